"""The steps of a history, after each of which the witness looks, and how they are drawn."""

import copy
import random
import shutil
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from clients.common.errors import InputError
from fugas_app.cli.export import export
from fugas_app.cli.purge import purge_folder
from fugas_app.errors import RunError
from fugas_app.operations.status import status_of
from fugas_app.store.export import split_statement
from strategies import RoundError
from tests.certificates import issued
from tests.failures import Failure
from tests.fugas_app.pipeline.site_edits import EDITS, SiteEdits
from tests.fugas_app.pipeline.statements import Examination
from tests.fugas_app.pipeline.truth import FIRST, Truth, all_of
from tests.fugas_app.pipeline.witness import Command, Request, Witness, require

LEAVERS = ("north", "west", "east")
RESTORED = ("manifest.json", "**/*", "*-*/**/*", "**/checkpoint*")
MOODS = (None, None, None, "harms", "unmeasured", "leaks")
APPROXIMATE_MOODS = (*MOODS[2:], *["faint", "stays", "overshoots", "returns"] * 2, "harms")


class History(SiteEdits):
    def __init__(self, driver):
        super().__init__()
        self.driver, self.out, self.witness = driver, driver.out, Witness(driver)
        self.backup = driver.folder / "backup"
        self.witness.look(Command("train"))
        self.back_up()

    def _give(self, command, job, failure=None, mood=None, samples=frozenset()):
        """`failure` is a kind of failure, and the number of files that the job gets to change."""
        self.driver.truth.begin(mood, self.witness.barred() | samples)
        has_ended = False
        with Failure(*failure).armed() if failure else nullcontext():
            try:
                job()
                has_ended = True
            except (InputError, RunError, RoundError) as error:
                print("refused:", error)
        self.witness.look(command._replace(has_ended=has_ended))
        self.certify(last=2)
        return has_ended

    def train(self, more, failure=None, **how):
        barred, online = self.witness.barred(), FIRST.keys() - self.driver.away
        if any(all_of(site) - barred for site in online):  # An app's strategy would wait for ever.
            self._give(Command("train"), lambda: self.driver.train(more, **how), failure)

    def _ask(self, request, reference=None, mood=None, failure=None, **how):
        witness, how = self.witness, {"method": None, "keep_old": False} | how
        if request.what:
            how["reference"] = reference = reference or f"R{len(witness.requests)}"
            witness.requests[reference] = request
        witness.has_word |= how.get("word", False)
        command = Command("forget", how["keep_old"], tuple(how.get("without", ())))
        was_recorded = witness.recorded()
        has_ended = self._give(
            command,
            lambda: self.driver.forget(**request.what, **how),
            failure,
            mood,
            request.samples,
        )
        require(
            was_recorded | ({reference} if has_ended else set()) <= {None, *witness.recorded()},
            "recorded",
        )

    def forget_sites(self, sites, **how):
        self._ask(Request({"clients": sites}, set().union(*map(all_of, sites))), **how)

    def forget_class(self, **how):
        samples = {(site, serial) for site in FIRST for serial in range(2, 400, 3)}
        held = {s for s in samples if s in all_of(s[0]) or self.driver.truth.has_copies}
        self._ask(Request({"classes": ["z"]}, held), **how)

    def forget_samples(self, site, start, count, **how):
        rows, name = self.rows(site), f"{len(self.witness.requests)}.txt"
        names = [(row.get("id") or line, row) for line, row in enumerate(rows, start=2)]
        if site not in self.edited:  # Only then do the ids of deleted rows still mean those rows.
            names = [(row["id"], row) for row in self.deleted[site]] + names
        chosen = names[start % len(names) :][:count]
        listed = ["id" if "id" in rows[0] else "line", *(str(name) for name, _ in chosen)]
        self.driver.sources[site].with_name(name).write_text("\n".join(listed))
        samples = {(site, int(row["a"])) for _, row in chosen}
        self._ask(Request({"lists": {site: name}}, samples), **how)

    def ask_again(self, place, **how):
        """A list that is read anew after an edit would mean other rows."""
        entries, requests = self.witness.status["requests"], self.witness.requests
        made = [
            entry["reference"]
            for entry in entries
            if entry["reference"]
            if entry["open"]
            or not self.edited & {*requests[entry["reference"]].what.get("lists", ())}
        ]
        if made:
            reference = made[-1 - place % len(made)]
            self._ask(requests[reference], reference, **how)

    def retrain_without_all(self, **how):
        self._ask(Request({}, set()), **how)

    def honour_what_is_open(self):
        """Whatever was cut short, the default must get through, unless a site's files stop it."""
        witness, self.driver.away = self.witness, set()
        if not witness.status["training-finished"]:
            self.train(0)
        for reference in sorted(witness.requests):
            if any(e["open"] for e in witness.status["requests"] if e["reference"] == reference):
                word = self.driver.world in ("imported", "tainted")
                self._ask(witness.requests[reference], reference, word=word)
        is_open = any(entry["open"] for entry in witness.status["requests"])
        require(not is_open or witness.changed or witness.seen, "stuck")

    def purge(self, failure=None):
        if self._give(Command("purge"), lambda: purge_folder(self.out, lambda: True), failure):
            for certificate in self.certify():
                require("not-purged" not in certificate.codes, "not-purged", [*certificate.codes])

    def certify(self, last=0):
        """Examine the certificates of the `last` entries of the status, or of all."""
        witness, certificates = self.witness, []
        for entry in witness.status["requests"][-last:]:
            try:
                certificate = issued(self.out, entry["number"] or entry["id"])
            except InputError:
                require(witness.is_restored, "certificate is refused")
                break
            Examination(witness, certificate, entry).run()
            is_shared = "shared-attempt" in certificate.codes
            witness.outcomes |= {certificate.outcome, *["shared"] * is_shared}
            certificates.append(certificate)
        return certificates

    def fail_to_certify(self, failure):
        if self.witness.receipts:
            self._give(Command("certificate"), lambda: issued(self.out, 1), failure)

    def outage(self, site):
        self.driver.away ^= {site}

    def back_up(self):
        shutil.rmtree(self.backup, ignore_errors=True)
        shutil.copytree(self.out, self.backup)

    def restore(self, pattern):
        """Not while the manifest has no spare copy, since its last change would then be lost."""
        spares = {file.read_bytes() for file in self.out.glob("*.spare")}
        if (self.out / "manifest.json").read_bytes() not in spares:
            return
        for file in filter(Path.is_file, self.backup.glob(pattern)):
            target = self.out / file.relative_to(self.backup)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
        self.witness.is_restored = True
        self._give(Command("restore"), lambda: None)
        self.export()

    def _exported(self, force):
        (file := self.driver.folder / "exported.safetensors").unlink(missing_ok=True)
        with suppress(InputError):
            export(self.out, file, force=force)
        return file.exists() and split_statement(file)[0]

    def export(self):
        status = self.witness.status
        is_open = any(entry["open"] for entry in status["requests"])
        require(self._exported(force=False) == (not is_open and status["sha256"]), "export")
        require(self._exported(force=True) == status["sha256"], "export")

    def damage_and_mend(self, which):
        current = self.out / self.witness.status["current"] / "model.safetensors"
        files = [
            current,
            *self.out.glob("initial.safetensors"),
            *sorted(self.out.glob("receipts/*")),
        ]
        whole = (file := files[which % len(files)]).read_bytes()
        file.write_bytes(whole[:-2] + bytes([whole[-2] ^ 1]) + whole[-1:])
        require(any(str(file) in p for p in status_of(self.out)["problems"]), "damage")
        require(file != current or not self._exported(force=True), "export")
        file.write_bytes(whole)


@contextmanager
def begun(kind, world, trained):
    """Yield a history that begins with a training. The folder `trained` keeps those for reuse."""
    if (start := trained / f"{kind.name}-{world}") not in _TRUTHS:
        start.mkdir()
        with (driver := kind(start, world, Truth())).watched():
            driver.begin()
        _TRUTHS[start] = driver.truth
    with TemporaryDirectory(dir=trained) as folder:
        shutil.copytree(start, folder, dirs_exist_ok=True)
        with (driver := kind(Path(folder), world, copy.deepcopy(_TRUTHS[start]))).watched():
            yield History(driver)


_TRUTHS = {}


def drawn_steps(rng, kind, world):
    """Yield each step's name and keywords."""
    pick, number = rng.choice, rng.randint

    def chance(share):
        return rng.random() < share

    def failure(most, share=0.3):
        count = number(0, pick([most // 4, most]))
        return (pick(["interrupt", "kill", "kill", "full disk"]), count) if chance(share) else None

    def how():
        drawn = {"failure": failure(16 if kind.name == "exact" else 50), "keep_old": chance(0.25)}
        if kind.name != "exact":
            is_retraining = (method := pick(kind.methods)) in (None, "retrain")
            drawn |= {"method": method, "mood": pick(MOODS if is_retraining else APPROXIMATE_MOODS)}
            drawn |= {"until_forgotten": chance(0.15), "without": [pick([*FIRST])] * chance(0.12)}
        return drawn | {"word": world in ("imported", "tainted") and chance(0.4)}

    def site():
        return {"site": pick(LEAVERS)}

    steps = {
        "forget_sites": (
            4,
            lambda: {"sites": sorted(rng.sample(LEAVERS, pick([1, 1, 2])))} | how(),
        ),
        "ask_again": (3, lambda: {"place": pick([0, 0, 1, 2, 3])} | how()),
        "train": (1.2, lambda: {"more": number(0, 2), "failure": failure(16, 0.2)}),
        "purge": (1.5, lambda: {"failure": failure(12)}),
        "fail_to_certify": (0.2, lambda: {"failure": failure(1, 1)}),
        "outage": (0.7, lambda: {"site": pick([*FIRST])}),
        "back_up": (0.8, dict),
        "restore": (1, lambda: {"pattern": pick(RESTORED)}),
        "export": (0.3, dict),
        "damage_and_mend": (0.2, lambda: {"which": number(0, 9)}),
    }
    if kind.name != "app":
        listed = {"start": lambda: number(0, 9), "count": lambda: number(1, 4)}
        steps["forget_samples"] = 3, lambda: site() | {k: v() for k, v in listed.items()} | how()
        steps["forget_class"] = 1.2, how
    if kind.name == "trained":
        steps["retrain_without_all"] = 1, lambda: how() | {"method": pick([None, "retrain"])}
    if kind.name != "app" and world != "copies":  # An edit would hide that they are copies.
        steps |= {
            "edit": (0.5, lambda: site() | {"edits": rng.sample([*EDITS], number(1, 2))}),
            "delete": (0.9, lambda: site() | {"forgotten": chance(0.7), "confirm": chance(0.6)}),
            "undelete": (0.3, site),
            "grow": (0.3, site),
            "return_under_another_id": (0.3, site),
        }
    for name in rng.choices([*steps], [weight for weight, _ in steps.values()], k=8):
        yield name, steps[name][1]()
    if chance(0.5):
        yield "honour_what_is_open", {}


def play(kind, seed, trained):
    """Play one history, to a last purge. Returns the outcomes that its certificates had."""
    rng = random.Random(seed)
    with begun(kind, world := rng.choice(kind.worlds), trained) as history:
        for name, keywords in drawn_steps(rng, kind, world):
            print(world, name, keywords)  # Shown if the history fails.
            getattr(history, name)(**keywords)
        history.certify()
        history.purge()
        return history.witness.outcomes
