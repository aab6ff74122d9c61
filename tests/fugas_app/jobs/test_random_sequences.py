"""Tests random sequences of requests, edits and failures against the batches really trained on.

They have interrupts, kills, full disks and restored backups. Each ends with a purge, and before and
after it a certificate for every request. FUGAS_SEQUENCES=1000 has Hypothesis play more of them,
and FUGAS_HISTORIES=1000 draws more that are independent of each other.
"""

import hashlib
import json
import os
import random
import shutil
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from clients.common.errors import InputError
from fugas_app.audit.verification import verify
from fugas_app.cli import export
from fugas_app.cli.purge import purge_folder
from fugas_app.cli.status import status_of
from fugas_app.errors import MistakenRequestError, RunError
from fugas_app.rounds import runner
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.tensors import read_model
from strategies import RoundError
from strategies.core.replies import views
from tests.certificates import issued
from tests.failures import Failure
from tests.sites import Sites, read_rows, rows_from, watching
from tests.support import current_model
from tests.witness import Witness

REFUSALS = (InputError, RunError, RoundError)
LEAVERS = st.sampled_from(["north", "west"])
METHODS = st.sampled_from(["retrain", "retrain", "fugas-undo", "continue", "fugas", "wreck"])
FAILURES = st.sampled_from(["interrupt", "kill", "full disk"])
KILLS = st.none() | st.tuples(FAILURES, st.integers(1, 16))
RESTORED = ["manifest.json", "**/*", "*-*/**/*", "**/checkpoint*"]
FIRST = {"north": 0, "south": 100, "west": 200}
EDITS = {
    "respell": lambda row, _: row | ({"id": str(int(row["id"]))} if row.get("id") else {}),
    "round": lambda row, _: row | {"b": f"{float(row['b']):.2f}"},
    "rescale": lambda row, _: row | {"c": f"{float(row['c']) + 5:.4f}"},
    "renumber": lambda row, place: row | {"id": f"{place:05}"},
    "unname": lambda row, _: {key: value for key, value in row.items() if key != "id"},
}
SEVERAL_EDITS = st.lists(st.sampled_from(list(EDITS)), min_size=1, max_size=2) | st.sampled_from(
    [["rescale", "unname"], ["rescale", "renumber"]]  # These leave no mark as it was.
)


def name_of(weights):
    return hashlib.sha256(b"".join(array.tobytes() for array in weights)).hexdigest()


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.sites = Sites.of_tables(
            self.folder, count=15, settings={"model": "tests.own_code:linear", "train.rate": 1e-5}
        )
        self.out = self.sites.out
        self.requests = {}
        """By reference: what was asked, and the serial numbers that it covers."""
        self.learnt, self.round, self.lies = {}, set(), []
        """By model, every serial number that led to it."""
        self.issued, self.edited, self.deleted = {}, set(), {site: [] for site in FIRST}
        self.restored, self.next_serial = False, dict.fromkeys(FIRST, 20)
        self.stack.enter_context(watching(self._see))
        self.stack.enter_context(mock.patch.object(runner, "play_round", self._tracing()))
        with self.stack:  # A start that fails gets no teardown.
            self.sites.train(1)
            self.back_up()
            self.witness = Witness(self.out, self.requests, self._learnt_by)
            self.stack = self.stack.pop_all()

    @initialize(site=st.none() | LEAVERS, start=st.integers(0, 9))
    def begin_with_forgotten_samples(self, site, start):
        """Most faults take a request, an edit and a training in a row, which is seldom drawn."""
        if site:
            self.forget_samples(site, start, 4, "continue", None)

    def teardown(self):
        with self.stack:
            if not sys.exception():
                self.certify()
                self.purge(None)

    def _learnt_by(self, file):
        return self.learnt.get(name_of(read_model(file)))

    def _barred(self):
        return {serial for _, serials in self.requests.values() for serial in serials}

    def _see(self, serials, labels, task):
        if task.part != "forget":
            self.round |= set(serials)
            self.lies += sorted(self._barred() & set(serials))

    def _tracing(self):
        play = runner.play_round

        def traced(federation, strategy, number, parameters, *how):
            self.round = set(self.learnt.get(name_of(views(parameters)), ()))
            played = play(federation, strategy, number, parameters, *how)
            self.learnt.setdefault(name_of(views(played.parameters)), self.round)
            return played

        return traced

    def _attempt(self, job, kill):
        """`kill` is a kind of failure, and the number of files that the job gets to change."""
        with Failure(*kill).armed() if kill else nullcontext():
            try:
                job()
            except REFUSALS as error:
                return error
        return None

    @rule(more=st.integers(0, 2), kill=KILLS)
    def train(self, more, kill):
        self._attempt(lambda: self.sites.train(more), kill)

    def _ask(self, what, serials, method, kill, reference=None):
        new, reference = reference is None, reference or f"R{len(self.requests)}"
        self.requests[reference] = what, serials
        changes = {"audit.max-accuracy-drop": 0} if method == "wreck" else {"recover.rounds": 1}
        method = "tests.own_code:Zeroed" if method == "wreck" else method
        error = self._attempt(
            lambda: self.sites.forget(method, reference=reference, changes=changes, **what), kill
        )
        if new and (isinstance(error, MistakenRequestError) or "left as a whole" in str(error)):
            self.requests[reference] = None, set()

    @rule(site=LEAVERS, method=METHODS, kill=KILLS)
    def forget_client(self, site, method, kill):
        self._ask({"clients": [site]}, set(range(FIRST[site], FIRST[site] + 100)), method, kill)

    @rule(method=METHODS, kill=KILLS)
    def forget_class(self, method, kill):
        self._ask({"classes": ["z"]}, set(range(2, 300, 3)), method, kill)

    @rule(
        site=LEAVERS, start=st.integers(0, 9), count=st.integers(1, 4), method=METHODS, kill=KILLS
    )
    def forget_samples(self, site, start, count, method, kill):
        rows = read_rows(self.sites.sources[site])
        names = [(row.get("id") or line, row) for line, row in enumerate(rows, start=2)]
        if site not in self.edited:  # Only then do the ids of deleted rows still mean those rows.
            names = [(row["id"], row) for row in self.deleted[site]] + names
        chosen = names[start % len(names) :][:count]
        header = "id" if "id" in rows[0] else "line"  # The column "a" could be an id too.
        listed = [header, *(name for name, _ in chosen)]
        lists = self.sites.write_list(site, listed, f"{len(self.requests)}.txt")
        self._ask({"lists": lists}, {int(row["a"]) for _, row in chosen}, method, kill)

    @rule(place=st.integers(0, 5), method=METHODS, kill=KILLS)
    def ask_again(self, place, method, kill):
        waiting = {r.reference for r in load_manifest(self.out).open_requests()}
        if made := [item for item in self.requests.items() if item[0] in waiting]:
            reference, (what, serials) = made[place % len(made)]
            self._ask(what, serials, method, kill, reference)

    @rule(kill=KILLS)
    def rebuild(self, kill):
        self._attempt(self.sites.forget, kill)

    @rule(kill=st.none() | st.tuples(FAILURES, st.integers(0, 9)))
    def purge(self, kill):
        refusal = self._attempt(lambda: purge_folder(self.out, lambda: True), kill)
        self.certify(purged=not (kill or refusal))

    @rule(kill=st.tuples(FAILURES, st.integers(0, 1)))
    def fail_to_certify(self, kill):
        if load_manifest(self.out).ledger:
            self._attempt(lambda: issued(self.out, 1), kill)

    @rule()
    def certify(self, purged=False):
        self.witness.look()
        for request in status_of(self.out)["requests"]:
            try:
                certificate = issued(self.out, request["number"] or request["id"])
            except InputError:
                assert self.restored
                return
            self.witness.examine(certificate, request)
            assert not (purged and "not-purged" in certificate.codes)

    @rule(site=st.sampled_from(list(FIRST)))
    def outage(self, site):
        self.sites.away ^= {site}

    def _rewrite(self, site, change):
        """A list that has not been read yet is only as good as the names in it."""
        if site not in load_manifest(self.out).unread_lists():
            self.sites.edit(site, change)

    @rule(
        site=LEAVERS,
        edits=SEVERAL_EDITS,
        then_train=st.sampled_from([1, 1, 0]),
    )
    def edit(self, site, edits, then_train):
        # Rows that were accepted as deleted are known again only if they return as they were.
        returned = {row["a"] for row in self.deleted[site]}

        def change(rows):
            for name in edits:
                rows = [r if r["a"] in returned else EDITS[name](r, n) for n, r in enumerate(rows)]
            return [
                {k: v for k, v in r.items() if k != "id" or "unname" not in edits}
                for r in rows[::-1]
            ]

        self.edited.add(site)
        self._rewrite(site, change)
        self.train(then_train, None)

    @rule(site=LEAVERS, forgotten=st.booleans(), confirm=st.booleans())
    def delete(self, site, forgotten, confirm):
        def change(rows):
            barred = [row for row in rows if int(row["a"]) in self._barred()]
            gone = barred if forgotten else rows[:2]
            if len(rows) - len(gone) < 6:
                return rows
            self.deleted[site] += gone
            return [row for row in rows if row not in gone]

        self._rewrite(site, change)
        held = {int(row["a"]) for row in read_rows(self.sites.sources[site])}
        if confirm and not held & self._barred():
            self._attempt(lambda: self.sites.train(1, confirmed=[site]), None)

    @rule(site=LEAVERS)
    def undelete(self, site):
        if site not in self.edited:
            held = {row["a"] for row in read_rows(self.sites.sources[site])}
            back = {row["a"]: row for row in self.deleted[site] if row["a"] not in held}
            self._rewrite(site, lambda rows: [*rows, *back.values()])

    @rule(site=st.sampled_from(list(FIRST)))
    def grow(self, site):
        first, self.next_serial[site] = (
            FIRST[site] + self.next_serial[site],
            self.next_serial[site] + 2,
        )
        self.sites.edit(site, lambda rows: [*rows, *rows_from(first, 2, "id" in rows[0])])

    @rule(site=LEAVERS)
    def return_under_another_id(self, site):
        if set(range(FIRST[site], FIRST[site] + 100)) <= self._barred():
            untouched = site not in self.edited and not self.deleted[site]
            alias = "newcomer" if untouched else site.title()
            self.sites.sources[alias] = self.sites.sources[site]
            self.train(1, None)
            del self.sites.sources[alias]

    @rule()
    def back_up(self):
        shutil.rmtree(self.folder / "backup", ignore_errors=True)
        shutil.copytree(self.out, self.folder / "backup")

    @rule(pattern=st.sampled_from(RESTORED))
    def restore(self, pattern):
        for file in filter(Path.is_file, (self.folder / "backup").glob(pattern)):
            target = self.out / file.relative_to(self.folder / "backup")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)
        self.restored = True
        self.export()

    @rule(which=st.integers(0, 9), then_train=st.booleans())
    def damage_and_mend(self, which, then_train):
        current = current_model(self.out)
        files = [current, self.out / "initial.safetensors", *sorted(self.out.glob("receipts/*"))]
        whole = (file := files[which % len(files)]).read_bytes()
        file.write_bytes(whole[:-2] + bytes([whole[-2] ^ 1]) + whole[-1:])
        assert any(str(file) in p for p in verify(self.out, load_manifest(self.out)).problems)
        if file == current:
            target = self.folder / "damaged.safetensors"
            assert self._attempt(lambda: export.export(self.out, target), None)
            assert not then_train or self._attempt(lambda: self.sites.train(1), None)
        file.write_bytes(whole)

    @rule()
    def export(self):
        file = self.folder / "exported.safetensors"
        file.unlink(missing_ok=True)
        export.export(self.out, file)
        manifest = load_manifest(self.out)
        done = [r for r in manifest.ledger if r.status == "done"]
        if done and manifest.current.startswith("request"):
            issued = self.out / done[-1].receipt_file
            assert not issued.exists() or sha256_of(file) in issued.read_text()

    @invariant()
    def the_witness_sees_every_step(self):
        self.witness.look()

    @invariant()
    def no_forgotten_sample_is_trained_on(self):
        assert not self.lies

    @invariant()
    def every_receipt_is_true_and_stays(self):
        files = {file.name: file.read_text() for file in self.out.glob("receipts/request-*")}
        assert self.issued.items() <= files.items()
        for name in files.keys() - self.issued.keys():
            receipt = json.loads(files[name])
            model = self.out / receipt["model-after"]["folder"] / "model.safetensors"
            if receipt["status"] == "done" and model.exists():
                assert sha256_of(model) == receipt["model-after"]["sha256"]
                if any("trained anew" in limit for limit in receipt["limits"]):
                    ledger = load_manifest(self.out).ledger
                    numbers = [receipt["request"], *receipt["also-settles"]]
                    for reference in filter(None, (ledger[n - 1].reference for n in numbers)):
                        learnt = self.learnt[name_of(read_model(model))]
                        assert not learnt & self.requests[reference][1]
        self.issued = files

    @invariant()
    def verify_and_status_tell_the_truth(self):
        facts = status_of(self.out)
        assert self.restored or not facts["problems"]
        assert sha256_of(current_model(self.out)) == facts["sha256"]
        shown = {request["reference"] for request in facts["requests"]}
        assert {reference for reference, (what, _) in self.requests.items() if what} <= shown
        # After a rebuild, with nothing open, the model has learnt nothing that was asked to go.
        done = [request for request in facts["requests"] if request["state"] == "done"]
        if (
            done
            and done[-1]["method"] == "retrain"
            and not any(r["open"] for r in facts["requests"])
        ):
            assert not self.learnt[name_of(read_model(current_model(self.out)))] & self._barred()


pytestmark = pytest.mark.slow
TestLife = Life.TestCase
TestLife.settings = settings(
    max_examples=int(os.environ.get("FUGAS_SEQUENCES", 20)),
    stateful_step_count=12,
    suppress_health_check=list(HealthCheck),
)


def drawn_steps(seed):
    """Hypothesis varies a few sequences many times over, and so seldom purges or restores."""
    rng = random.Random(seed)
    pick, number = rng.choice, rng.randint
    failures, sites, leavers = ["interrupt", "kill", "full disk"], list(FIRST), ["north", "west"]
    methods = ["retrain", "fugas-undo", "fugas-undo", "continue", "fugas", "wreck"]

    def kill(least=1, most=22):
        return None if rng.random() < 0.6 else (pick(failures), number(least, most))

    steps = {
        "train": (2, lambda: (number(0, 2), kill())),
        "forget_client": (3, lambda: (pick(leavers), pick(methods), kill())),
        "forget_class": (1.5, lambda: (pick(methods), kill())),
        "forget_samples": (
            3,
            lambda: (pick(leavers), number(0, 9), number(1, 4), pick(methods), kill()),
        ),
        "ask_again": (2, lambda: (number(0, 5), pick(methods), kill())),
        "rebuild": (1, lambda: (kill(),)),
        "purge": (3, lambda: (kill(0, 9),)),
        "fail_to_certify": (0.5, lambda: ((pick(failures), number(0, 1)),)),
        "certify": (1, tuple),
        "outage": (0.6, lambda: (pick(sites),)),
        "edit": (0.4, lambda: (pick(leavers), [pick(list(EDITS))], 1)),
        "delete": (0.5, lambda: (pick(leavers), rng.random() < 0.5, rng.random() < 0.5)),
        "undelete": (0.3, lambda: (pick(leavers),)),
        "grow": (0.3, lambda: (pick(sites),)),
        "back_up": (1, tuple),
        "restore": (1, lambda: (pick(RESTORED),)),
        "export": (0.3, tuple),
    }
    names = rng.choices(list(steps), [weight for weight, _ in steps.values()], k=8)
    return [(name, steps[name][1]()) for name in names]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUGAS_HISTORIES", 3))))
def test_no_sentence_of_a_history_is_false(seed):
    life = Life()
    try:
        for name, arguments in drawn_steps(seed):
            getattr(life, name)(*arguments)
            life.the_witness_sees_every_step()
            life.no_forgotten_sample_is_trained_on()
            life.every_receipt_is_true_and_stays()
            life.verify_and_status_tell_the_truth()
    finally:
        life.teardown()
