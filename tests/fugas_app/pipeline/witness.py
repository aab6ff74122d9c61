"""After each step of a history, check receipts, deletions and the status against the truth."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from fugas_app.operations.status import status_of
from fugas_app.store.files import sha256_of
from tests.fugas_app.pipeline.truth import CLEAR, FIRST, all_of

RETRAININGS = ("retrain", "fast-retrain")
REBUILDS = (*RETRAININGS, "federaser")
CERTAIN = ("retrained", "exact")
PROVEN = (*CERTAIN, "forgotten")
WARNINGS = {
    *("evidence-only", "looks", "not-measured", "partly-measured", "weak-test", "earlier-unread"),
    *("copies", "subtraction", "app-state", "running-statistics", "column-scales", "column-kinds"),
    *("trusts-sites", "earlier-totals"),
}
"""These findings only warn. Every other code needs a check, or the history fails."""


class FalseStatementError(AssertionError):
    def __init__(self, code, *about):
        super().__init__(code, *about)
        self.code = code


def require(is_true, code, *about):
    if not is_true:
        raise FalseStatementError(code, *about)


class Request(NamedTuple):
    """The keywords that name a request's data, and the samples that they meant."""

    what: dict
    samples: set


class Command(NamedTuple):
    kind: str
    keep_old: bool = False
    without: tuple = ()
    has_ended: bool = True
    """False if it was refused or cut short."""


class Witness:
    def __init__(self, driver):
        self.driver, self.out, self.truth = driver, driver.out, driver.truth
        self.requests, self.receipts, self.commands = {}, {}, {}
        """By reference, the requests. By number, the receipts and the commands that issued them."""
        self.honoured, self.passed, self.seen = {}, set(), set()
        """By sample, the attempt that unlearned it. What the sites last read as gone, or there."""
        self.changed, self.confirmed = set(), set()
        """The sites whose files have been changed, and those that the operator has vouched for."""
        self.has_word = driver.world not in ("imported", "tainted")
        self.is_restored, self.outcomes = False, set()
        self._may_keep_old = False
        """Whether a command with --keep-old was cut short, so that its request may still keep."""
        self.status, self._texts, self._protected = None, {}, set()
        self._has_first = self._was_cut_short = False

    def recorded(self):
        """The references in the files of the inbox."""
        return {json.loads(f.read_bytes())["reference"] for f in self.out.glob("inbox/[!.]*.json")}

    def barred(self):
        return set().union(*(self.requests[reference].samples for reference in self.recorded()))

    def samples_of(self, entry):
        """The data of an entry of the status. One with no reference stands for all before it."""
        entries = [entry] if entry["reference"] else self.status["requests"][: entry["number"]]
        return set().union(
            *(self.requests[e["reference"]].samples for e in entries if e["reference"])
        )

    def adopted(self):
        return [receipt for receipt in self.receipts.values() if receipt["status"] == "done"]

    def adopted_readings(self):
        return [self.truth.readings[self._model(receipt)] for receipt in self.adopted()]

    def receipt_with(self, digest):
        own = (
            n for n, t in self._texts.items() if hashlib.sha256(t.encode()).hexdigest() == digest
        )
        return self.receipts[next(own)]

    def older(self, number, *names):
        """The files of an attempt and of all before it, apart from the model that it made."""
        folders = self.truth.folders[: self.truth.folders.index(f"request-{number}") + 1]
        result = self.out / self.receipts[number]["model-after"]["folder"] / "model.safetensors"
        files = (
            f for folder in folders for n in names for f in (self.out / folder).rglob(f"*{n}*")
        )
        return [file for file in files if file != result]

    def older_models(self, number):
        return self.older(number, "model.safetensors", "checkpoint")

    def is_proven(self, samples):
        """Whether the current model never met each sample, or its site has read it as gone."""
        left = self.truth.learnt[self.truth.model_in[self.status["sha256"]]] & samples
        # A site cannot read a row that it has deleted, or that an edit has made a held-out one.
        return not (
            {s for s in left - self.passed if s[0] not in self.changed} or samples & self.seen
        )

    def look(self, command):
        before, self.status = self.status, status_of(self.out)
        require(not self.truth.trespasses, "barred", self.truth.trespasses)
        new = [self._take_in(entry, command) for entry in self._newly_closed()]
        self._check_current(before, command, [r for r in new if r["status"] == "done"])
        self._check_deletions(before, command, new)
        self._may_keep_old |= command.keep_old and not command.has_ended
        self._check_clients()
        self._check_requests()
        self._check_problems(command)

    def _check_problems(self, command):
        """A killed command leaves an exact head with two versions, and the status must say so."""
        self._was_cut_short |= not command.has_ended
        for problem in () if self.is_restored else self.status["problems"]:
            is_left_over = self.driver.name == "exact" and Path(problem.split()[0]).exists()
            require(is_left_over and self._was_cut_short, "status: problems", problem)

    def _newly_closed(self):
        for entry in (entry for entry in self.status["requests"] if entry.get("receipt")):
            folder = f"request-{entry['number']}"
            files = (self.out / f"receipts/{folder}.json", self.out / folder / ".receipt.json")
            text = next(file.read_text() for file in files if file.exists())
            require(self._texts.setdefault(entry["number"], text) == text, "receipt-stays", entry)
            if entry["number"] not in self.receipts:
                yield entry

    def _take_in(self, entry, command):
        number, samples = entry["number"], self.samples_of(entry)
        receipt = self.receipts[number] = json.loads(self._texts[number])
        self.commands[number] = command
        self._check_verdict(receipt, samples)
        self._check_findings(receipt, samples, command)
        if receipt["status"] != "done":
            return receipt
        method = receipt["method"]["name"]
        for covered in self.status["requests"][:number] if method in REBUILDS else [entry]:
            self.honoured = dict.fromkeys(self.samples_of(covered), number) | self.honoured
        if method in RETRAININGS:
            self.seen.clear()
        for read, z in self.truth.readings[self._model(receipt)].items():
            self.seen = self.seen | read if abs(z) == CLEAR else self.seen - read
            self.passed |= read if receipt["verdict"] == "forgotten" else set()
        return receipt

    def _model(self, receipt, which="model-after"):
        return self.truth.model_in[receipt[which]["sha256"]]

    def _accuracies(self, receipt):
        """Of the new model, and of those that an attempt may compare it with."""
        earlier = [self.receipts[attempt["request"]] for attempt in receipt["earlier-attempts"]]
        old = [self.truth.accuracy.get(self._model(r, "model-before")) for r in (receipt, *earlier)]
        return self.truth.accuracy.get(self._model(receipt)), old

    def is_sound(self, receipt):
        """Whether utility was measured and has not fallen. None if the baseline decides it."""
        new, old = self._accuracies(receipt)
        answers = {None not in (new, each) and new >= each for each in old}
        return self.driver.name == "exact" or (answers.pop() if len(answers) == 1 else None)

    def _check_verdict(self, receipt, samples):
        verdict, method, truth = receipt["verdict"], receipt["method"]["name"], self.truth
        read = [z for part, z in truth.readings[self._model(receipt)].items() if part <= samples]
        is_clean = truth.is_clean(receipt["model-after"]["sha256"], samples)
        # From the same first weights, it can remake the very model in which a trace was read.
        cites_a_trace = any(finding["code"] == "outlived" for finding in receipt["findings"])
        checks = {
            "retrained": method in RETRAININGS and is_clean and self.has_word and CLEAR not in read,
            "exact": method == "exact" and is_clean,
            "forgotten": read and max(map(abs, read)) < 2.5,
            "inconclusive": CLEAR not in read or bool(cites_a_trace and receipt["still-open"]),
            "masked": any(read),
            "not-forgotten": any(read),
            "damaged": method not in RETRAININGS and not self.is_sound(receipt),
        }
        require(checks[verdict], verdict, receipt["request"], read)
        require((verdict == "damaged") == (receipt["status"] == "rejected"), "status")
        for number in (
            receipt["also-settles"] if method in REBUILDS and not truth.has_copies else ()
        ):
            settled = self.samples_of(self.status["requests"][number - 1])
            is_left_out = truth.is_clean(receipt["model-after"]["sha256"], settled)
            require(is_left_out or not self.has_word, "also-settles", number)
        if method in RETRAININGS:
            used = {site for site, _ in truth.learnt[self._model(receipt)]}
            require(used == {*receipt["history"]["clients"]}, "history", used)

    def _check_findings(self, receipt, samples, command):
        found = {finding["code"]: finding for finding in receipt["findings"]}
        learnt, (new, old) = self.truth.learnt[self._model(receipt)], self._accuracies(receipt)
        used, readings = {site for site, _ in learnt}, self.truth.readings[self._model(receipt)]
        checks = {
            "without": lambda f: f["clients"] == [*command.without] and not used & {*f["clients"]},
            "utility-fell": lambda _: new == 0 and 1 in old,
            "utility-unknown": lambda _: None in (new, *old),
            "missed-rounds": lambda _: receipt["method"]["name"] not in RETRAININGS,
            "copies-found": lambda _: self.truth.has_copies,
            "vouched": lambda f: {*f["clients"]} <= self.confirmed,
            "unmatched": lambda f: {*f["clients"]} <= self.changed,
            "starting-point": lambda _: self.driver.world in ("imported", "tainted"),
            "pretrained": lambda _: self.has_word and self._starts_clean(receipt),
            "earlier-seen": lambda _: any(readings.values()),
            "outlived": lambda f: self.receipts[f["request"]]["verdict"] == "not-forgotten",
        }
        for code in found.keys() - WARNINGS:
            require(checks[code](found[code]), code, receipt["request"])
        require(self.has_word or "starting-point" in found, "starting-point is left out")
        if receipt["method"]["name"] in RETRAININGS:
            staying = {site for site in FIRST if not all_of(site) <= self.barred()}
            require(staying - used <= {*found.get("without", {}).get("clients", ())}, "everyone")
            is_told = bool(found.keys() & {"utility-fell", "utility-unknown"})
            require(self.is_sound(receipt) in (None, not is_told), "utility is left out")

    def _starts_clean(self, receipt):
        retrainings = [r for r in self.adopted() if r["method"]["name"] in RETRAININGS]
        return self.driver.world != "tainted" or bool(retrainings)

    def _check_current(self, before, command, adopted):
        file = self.out / self.status["current"] / "model.safetensors"
        require(file.exists() and sha256_of(file) == self.status["sha256"], "current model")
        if command.kind != "train":
            expected = adopted[-1]["model-after"]["sha256"] if adopted else before["sha256"]
            require(self.status["sha256"] == expected, "current model")
        histories = [r["history"] for r in self.adopted() if r["history"]]
        first = self.out / (histories[-1]["first-weights"] if histories else "initial.safetensors")
        # Imported weights count as clean only once a receipt has taken the operator's word.
        if self.driver.name != "exact" and (self.driver.world != "imported" or self._has_first):
            require(first.exists(), "first weights")
        self._has_first = first.exists() and bool(histories)

    def _may_purge(self):
        if not (adopted := self.adopted()):
            return False
        last = adopted[-1]
        is_wanted = last["verdict"] in PROVEN and not self.commands[last["request"]].keep_old
        is_due = is_wanted and self.is_sound(last)
        # After a fall in utility, it waits for the operator's own purge.
        falls = (f["code"] == "utility-fell" for r in adopted[:-1] for f in r["findings"])
        return None if is_due and (any(falls) or self._may_keep_old) else is_due

    def _check_deletions(self, before, command, new):
        """An exact head always deletes its old head, unless it was asked to keep that."""
        is_exact = self.driver.name == "exact"
        if command.keep_old or not is_exact:
            self._protected |= {r["model-before"]["folder"] for r in new}
        if before and not is_exact:
            self._protected.add(before["current"])
        gone = {f for f in self._protected if not (self.out / f / "model.safetensors").exists()}
        has_purged = before and self.status["purges"] != before["purges"]
        if (gone or has_purged) and command.kind != "purge":
            is_due = command.kind == "forget" and not command.keep_old
            require(is_due and self._may_purge() is not False, "purged by itself", gone)
        self._protected = set() if has_purged and is_exact else self._protected - gone
        if new and command.has_ended and self._may_purge():
            require(not self.older_models(new[-1]["request"]), "did not purge")

    def _check_clients(self):
        barred, current = self.barred(), self.status["sha256"]
        used = {site for site, _ in self.truth.learnt.get(self.truth.model_in.get(current), ())}
        for client in (client for client in self.status["clients"] if client["id"] in FIRST):
            own = all_of(client["id"])
            is_unlearned = own <= self.honoured.keys()
            has_no_copy = self.truth.is_clean(current, own) or own & self.passed
            checks = {
                "taking part": not own <= barred,
                "left out of the current model": client["id"] not in used and not own <= barred,
                "waiting to read a list": own & barred,
                "leaving": own <= barred and not is_unlearned,
                "left, not proven": is_unlearned,
                "left, but the audit still sees its data": is_unlearned,
                "forgotten": own <= barred and self.is_proven(own) and has_no_copy,
            }
            require(checks[client["state"]], f"status: {client['state']}", client["id"])

    def _check_requests(self):
        entries, adopted = self.status["requests"], self.adopted()
        require(self.recorded() <= {entry["reference"] for entry in entries}, "status: lost")
        still_open = {entry["reference"] for entry in entries if entry["open"]}
        for entry in entries:
            receipt = self.receipts.get(entry["number"], {})
            require(entry.get("verdict") == receipt.get("verdict"), "status: verdict", entry)
            if entry["state"] == "covered by another" and entry["reference"]:
                require(self.samples_of(entry) <= self.honoured.keys(), "status: covered", entry)
            if entry["reference"] and entry["reference"] not in still_open:
                require(self.samples_of(entry) <= self.honoured.keys(), "status: closed", entry)
            if entry.get("purged") and receipt in adopted and not self.is_restored:
                require(not self.older_models(entry["number"]), "status: purged", entry)
        require(still_open or not self.seen, "status: seen")
        if not self.status["next"]:
            require(self.is_proven(self.barred()), "status: nothing to do")
            require(not (adopted and self.older_models(adopted[-1]["request"])), "status: no purge")
