"""Check each sentence of a certificate against what was seen to happen, step by step.

The witness knows which samples each request meant and which samples each model was trained on,
and notes when each file appeared. It uses none of the certificate's code.
"""

import json
import math
import re
from datetime import datetime

from fugas_app.operations.status import status_of
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.tensors import read_arrays

SITES = ("north", "south", "west")
CLAIM_NOTHING = {
    *("nothing-shown", "not-shown", "nothing-deleted", "all-kept", "not-purged", "out-of-reach"),
    *("model-kept", "record-kept", "fingerprint", "copies", "subtraction", "no-planted-test"),
    *("column-scales", "column-kinds", "not-measured", "partly-measured", "unmatched", "vouched"),
    *("earlier-part", "twins"),
}
"""These only warn. Every other sentence needs a check below, or the test fails."""


def in_words(time):
    moment = datetime.fromisoformat(time)
    return f"{moment.day} {moment:%B %Y at %H:%M}"


class Witness:
    def __init__(self, out, requests, learnt_by):
        self.out, self.requests, self._learnt_by = out, requests, learnt_by
        self.step, self.appeared, self.learnt, self.honoured = 0, {}, {}, {}
        """By file and hash, its first step. By hash, a model's samples. By sample, its step."""

    def look(self):
        self.step += 1
        self.files = {file: sha256_of(file) for file in self.out.glob("*-*/**/*.safetensors*")}
        for file, digest in self.files.items():
            self.appeared.setdefault((file, digest), self.step)
            if file.name == "model.safetensors" and digest not in self.learnt:
                self.learnt[digest] = self._learnt_by(file)
        self.ledger = load_manifest(self.out).ledger
        done = [request for request in self.ledger if request.status == "done"]
        rebuilt = max((r.number for r in done if r.method.name == "retrain"), default=0)
        for request in [*done, *self.ledger[:rebuilt]]:
            for serial in self.serials_of(request.reference):
                self.honoured.setdefault(serial, (self.step, request.number))

    def serials_of(self, reference):
        return self.requests[reference][1] if reference else set()

    def receipt(self, number):
        folder = self.out / f"request-{number}"
        for file in (self.out / f"receipts/{folder.name}.json", folder / ".receipt.json"):
            if self.ledger[number - 1].closed and file.exists():
                return json.loads(file.read_bytes())
        return None

    def examine(self, certificate, request):
        """`request` is its entry in the status."""
        reference = request["reference"]
        what, serials = self.requests[reference] if reference else ({}, set(self.honoured))
        named = {*(what or {}).get("clients", ()), *(what or {}).get("lists", ())}
        if what is not None:  # Otherwise it was refused as a mistake, and then killed.
            assert not any(certificate.mentions(site) for site in {*SITES} - named)
        assert {*re.findall(r"\bR\d+\b", certificate.page)} == {reference} - {None}
        if request["number"] and not reference:
            before = self.ledger[: request["number"]]
            serials = set().union(*(self.serials_of(r.reference) for r in before))
        facts = Facts(self, certificate, request, named, serials)
        for code in certificate.codes.keys() - CLAIM_NOTHING:
            assert facts.holds(code, certificate.codes[code]), (code, request)
        assert facts.outcome_holds(), (certificate.outcome, request)


class Facts:
    """What the witness knows about one request."""

    def __init__(self, witness, certificate, request, named, serials):
        self.witness, self.out, self.request = witness, witness.out, request
        self.certificate, self.named, self.serials = certificate, named, serials
        closed = (witness.receipt(r.number) for r in witness.ledger if r.closed)
        self.adopted = [receipt for receipt in closed if receipt["status"] == "done"]
        self.model = certificate.document["model"]["sha256"]
        self.receipt = witness.receipt(request["number"]) if request["number"] else None
        if "shared-attempt" in certificate.codes:
            self.receipt = [r for r in self.adopted if r["model-after"]["sha256"] == self.model][-1]
        moments = (witness.honoured.get(serial, (math.inf, math.inf)) for serial in serials)
        self.step, self.number = max(moments, default=(0, 0))
        """When the last of its samples was unlearned, and by which attempt."""

    def outcome_holds(self):
        outcome = self.certificate.outcome
        if self.receipt is None:
            return outcome == "unfinished" or (outcome == "covered" and self.step < math.inf)
        return outcome == self.receipt["verdict"].replace("damaged", "failed")

    def older(self, *names):
        """The files that were there before the data was unlearned, but for what came of that."""
        newer = [r["model-after"]["sha256"] for r in self.adopted if r["request"] >= self.number]
        return [
            file
            for file, digest in self.witness.files.items()
            if any(name in file.name for name in names) and digest not in newer
            if self.witness.appeared[file, digest] < self.step
        ]

    def is_clean(self, digest):
        return not self.witness.learnt[digest] & self.serials

    def is_dated_by_a_purge(self, text):
        files = [*self.out.glob("receipts/purge-*"), *self.out.glob(".purge-*.json")]
        return any(in_words(json.loads(f.read_bytes())["finished-at"]) in text for f in files)

    def has_no_sum(self):
        ways = {r["method"]["name"] for r in self.adopted if r["request"] >= self.number}
        left = {client for r in self.adopted for client in r["forgotten"]["clients"]}
        what = self.witness.requests.get(self.request["reference"], ({},))[0] or {}
        holders = SITES if "classes" in what else self.named
        with_sums = {s for s in holders for file in self.witness.files if f"-{s}." in file.name}
        if "clients" in what:
            return not with_sums
        return self.step < math.inf and (not with_sums - left or ways & {"retrain", "fugas-undo"})

    def has_site_figures(self):
        clients = load_manifest(self.out).clients
        histories = (read_arrays(f)[0] for f in self.out.glob("training-*/history.safetensors"))
        sites = self.named
        if not self.request["reference"]:  # A rebuild names no site, and covers all that left.
            sites = self.witness.ledger[self.request["number"] - 1].removal.clients
        return any(clients[s].classes for s in sites) or any({*sites} & {*h} for h in histories)

    def holds(self, code, text):
        request, receipt, ledger = self.request, self.receipt, self.witness.ledger
        method = receipt and receipt["status"] == "done" and receipt["method"]["name"]
        later = [r for r in self.adopted if r["request"] > (request["number"] or 0)]
        dated = [r for r in later if in_words(r["finished-at"]) in text]
        current = status_of(self.out)["current"] if code.startswith("model-") else None
        checks = {
            "asked": lambda: all(f'"{site}"' in text for site in self.named),
            "barred": lambda: True,  # An invariant of every step.
            "no-attempt": lambda: request["number"] is None,
            "shared-attempt": lambda: request["number"] is None and self.step < math.inf,
            "pending": lambda: request["state"] == "pending",
            "abandoned": lambda: request["state"] == "abandoned",
            "rejected": lambda: request["state"] == "rejected",
            "no-model": lambda: not (method or self.model),
            "finished": lambda: in_words(receipt["finished-at"]) in text,
            "earlier-attempts": lambda: any(r.closed for r in ledger[: receipt["request"] - 1]),
            "retrained": lambda: method == "retrain" and self.is_clean(self.model),
            "left-out": lambda: self.is_clean(self.model),
            "trained-on": lambda: method == "continue",
            "adjusted": lambda: method not in (None, False, "retrain"),
            "changed-earlier": lambda: self.number < request["number"],
            "changed-since": lambda: dated and self.step < math.inf,
            "rebuilt-since": lambda: any(self.is_clean(r["model-after"]["sha256"]) for r in dated),
            "model-current": lambda: (
                sha256_of(self.out / current / "model.safetensors") == self.model
            ),
            "model-replaced": lambda: current != receipt["model-after"]["folder"],
            "models-purged": lambda: (
                not self.older("model", "checkpoint") and self.is_dated_by_a_purge(text)
            ),
            "scores-purged": lambda: not self.older("scores") and self.is_dated_by_a_purge(text),
            "site-figures-purged": lambda: (
                not self.has_site_figures() and self.is_dated_by_a_purge(text)
            ),
            "sums-gone": self.has_no_sum,
            "models-gone": lambda: not self.older("model", "checkpoint"),
            "models-kept": lambda: sum("/sums/" not in str(f) for f in self.witness.files) > 1,
            "scores-kept": lambda: any("scores" in file.name for file in self.witness.files),
            "sums-kept": lambda: any(file.parent.name == "sums" for file in self.witness.files),
            "site-figures-kept": lambda: not request["reference"] or self.has_site_figures(),
        }
        return checks[code]()
