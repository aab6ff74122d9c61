"""Check each statement of a certificate, by its code, against what the witness knows."""

import json
import math
import re
from datetime import datetime
from itertools import combinations

from fugas_app.store.files import sha256_of
from fugas_app.store.tensors import read_arrays
from tests.fugas_app.pipeline.truth import FIRST, all_of, name_of, serials
from tests.fugas_app.pipeline.witness import (
    CERTAIN,
    PROVEN,
    REBUILDS,
    RETRAININGS,
    Request,
    require,
)

CLAIM_NOTHING = {
    *("nothing-shown", "not-shown", "nothing-deleted", "all-kept", "not-purged", "out-of-reach"),
    *("model-kept", "record-kept", "later-models", "copies", "no-proof", "earlier-part"),
    *("usual-range", "barred"),
}
"""These only warn or explain, apart from "barred", which the witness checks at every step."""


def in_words(time):
    moment = datetime.fromisoformat(time)
    return f"{moment.day} {moment:%B %Y at %H:%M}"


class Examination:
    """One certificate, which is for `entry` of the status."""

    def __init__(self, witness, certificate, entry):
        self.witness, self.truth, self.out = witness, witness.truth, witness.out
        self.certificate, self.entry, self.codes = certificate, entry, certificate.codes
        self.what = witness.requests.get(entry["reference"], Request({}, set())).what
        self.samples, self.model = (
            witness.samples_of(entry),
            certificate.document["model"]["sha256"],
        )
        self.named = {*self.what.get("clients", ()), *self.what.get("lists", ())}
        self.receipt = witness.receipts.get(entry["number"])
        if "shared-attempt" in self.codes:
            self.receipt = witness.receipt_with(certificate.document["receipt-sha256"])
        self.is_adopted = self.receipt in witness.adopted()
        self.honoured = max(witness.honoured.get(sample, math.inf) for sample in self.samples)
        """The number of the attempt that unlearned the last of the samples."""
        self.number = self.receipt["request"] if self.is_adopted else self.honoured

    def run(self):
        certificate, entry = self.certificate, self.entry
        require(not any(map(certificate.mentions, FIRST.keys() - self.named)), "names", entry)
        references = {*re.findall(r"\bR\d+\b", certificate.page)}
        require(references == {entry["reference"]} - {None}, "names", entry)
        require(self._outcome_holds(), certificate.outcome, entry)
        # The witness has checked the receipt's findings already.
        found = {finding["code"] for finding in self.receipt["findings"]} if self.is_adopted else ()
        for code in self.codes.keys() - CLAIM_NOTHING - {*found}:
            require(self._holds(code, self.codes[code]), code, entry)
        if self.is_adopted:
            require(self.model == self.receipt["model-after"]["sha256"], "fingerprint", entry)
            is_told = "models-kept" in self.codes or not self.witness.older_models(self.number)
            require(is_told, "models-kept is left out", entry)
            require(
                {*found} & {"starting-point"} <= self.codes.keys(), "starting-point is left out"
            )

    def _outcome_holds(self):
        outcome, witness = self.certificate.outcome, self.witness
        if self.receipt is None:
            return outcome == "unfinished" or (outcome == "covered" and self.honoured < math.inf)
        if outcome == "seen-again":
            return self.receipt["verdict"] in PROVEN and "seen-elsewhere" in self.codes
        # A shared attempt's doubts may be about another request's data.
        is_apart = "shared-attempt" in self.codes and self.receipt["verdict"] == "inconclusive"
        if outcome != self.receipt["verdict"].replace("damaged", "failed") and not (
            is_apart and outcome in CERTAIN
        ):
            return False
        if outcome in CERTAIN:
            return self._is_clean(self.model) and self._is_clean(witness.status["sha256"])
        return (
            outcome != "forgotten"
            or "earlier-part" in self.codes
            or witness.is_proven(self.samples)
        )

    def _is_clean(self, digest):
        return self.truth.is_clean(digest, self.samples)

    def _was_not_used(self, digest):
        """Copies at another site are other records."""
        is_tainted = self.witness.driver.world == "tainted"
        return is_tainted or not self.truth.learnt[self.truth.model_in[digest]] & self.samples

    def _has_no_old_model(self):
        files = self.out.rglob("model.safetensors") if self.certificate.outcome in CERTAIN else ()
        is_clean = all(self._is_clean(sha256_of(file)) for file in files)
        return is_clean and not self.witness.older_models(self.number)

    def _is_dated_by_a_purge(self, text):
        files = [*self.out.glob("receipts/purge-*"), *self.out.glob(".purge-*.json")]
        return any(in_words(json.loads(f.read_bytes())["finished-at"]) in text for f in files)

    def _sums(self):
        return [*self.out.glob("**/*sums/*.safetensors*")]

    def _has_no_sum(self):
        holders = FIRST if "classes" in self.what else {site for site, _ in self.samples}
        files = {site: [f for f in self._sums() if site in f.name] for site in holders}
        if self.witness.driver.name == "exact":
            grams = (read_arrays(f)[0]["gram"] for own in files.values() for f in own)
            return not any(self.truth.summed[name_of([g])] & serials(self.samples) for g in grams)
        since = (r for r in self.witness.adopted() if r["request"] >= self.honoured)
        is_renewed = {r["method"]["name"] for r in since} & {*REBUILDS, "fugas-undo"}
        return not any(files[s] and (all_of(s) <= self.samples or not is_renewed) for s in holders)

    def _has_site_figures(self):
        sites = {site for site in FIRST if all_of(site) <= self.samples}
        newest = max(
            self.out.glob("manifest.*"), key=lambda f: json.loads(f.read_bytes())["serial"]
        )
        clients = json.loads(newest.read_bytes())["clients"]
        histories = (read_arrays(f)[0] for f in self.out.glob("training-*/history.safetensors"))
        return any(clients[s]["classes"] for s in sites) or any(sites & {*h} for h in histories)

    def _reading_holds(self, text):
        readings = self.truth.readings[self.truth.model_in[self.model]]
        own = [z for part, z in readings.items() if part <= self.samples]
        said = float(re.findall(r"-?\d+\.\d", text)[-1])
        # Some of those readings may have been made for other requests.
        pools = (pool for n in range(len(own)) for pool in combinations(own, n + 1))
        return any(abs(said - sum(pool) / math.sqrt(len(pool))) < 0.06 for pool in pools)

    def _holds(self, code, text):
        witness, entry, receipt = self.witness, self.entry, self.receipt
        method = self.is_adopted and receipt["method"]["name"]
        number = receipt["request"] if receipt else entry["number"] or 0
        later = [r for r in witness.adopted() if r["request"] > number]
        dated = [r for r in later if in_words(r["finished-at"]) in text]
        is_current = (
            self.is_adopted and receipt["model-after"]["folder"] == witness.status["current"]
        )
        checks = {
            "asked": lambda: all(f'"{site}"' in text for site in self.named),
            "no-attempt": lambda: entry["number"] is None,
            "shared-attempt": lambda: self.honoured <= receipt["request"] != entry["number"],
            "pending": lambda: entry["state"] == "pending",
            "abandoned": lambda: (
                entry["state"] in ("abandoned", "covered by another")
                and entry["number"] is not None
            ),
            "rejected": lambda: receipt["status"] == "rejected",
            "no-model": lambda: not (method or self.model),
            "finished": lambda: in_words(receipt["finished-at"]) in text,
            "earlier-attempts": lambda: min(witness.receipts) < receipt["request"],
            "solved": lambda: method == "exact" and self._was_not_used(self.model),
            "exact-in-doubt": lambda: self._was_not_used(self.model),
            "same-model": lambda: self._is_clean(self.model),
            "retrained": lambda: method in RETRAININGS and self._was_not_used(self.model),
            "left-out": lambda: self._is_clean(self.model),
            "rebuilt": lambda: method == "federaser" and self._was_not_used(self.model),
            "trained-on": lambda: method == "continue",
            "adjusted": lambda: method in ("fugas", "fugas-undo"),
            "tracer-reading": lambda: self._reading_holds(text),
            "bound": lambda: receipt["verdict"] == "forgotten",
            "seen": lambda: receipt["verdict"] in ("masked", "not-forgotten"),
            "seen-elsewhere": lambda: any(any(z.values()) for z in witness.adopted_readings()),
            "changed-earlier": lambda: self.honoured < entry["number"],
            "changed-since": lambda: dated and self.honoured < math.inf,
            "rebuilt-since": lambda: any(
                self._was_not_used(r["model-after"]["sha256"]) for r in dated
            ),
            "model-current": lambda: is_current,
            "model-replaced": lambda: not is_current,
            "models-purged": lambda: self._has_no_old_model() and self._is_dated_by_a_purge(text),
            "models-gone": self._has_no_old_model,
            "scores-purged": lambda: self._has_no_scores() and self._is_dated_by_a_purge(text),
            "site-figures-purged": lambda: (
                not self._has_site_figures() and self._is_dated_by_a_purge(text)
            ),
            "sums-gone": self._has_no_sum,
            "models-kept": lambda: (
                len([*self.out.rglob("*model.safetensors*"), *self.out.rglob("*checkpoint*")]) > 1
                or [*self.out.rglob("server-optimizer*")]
                or witness.driver.world in ("imported", "tainted")
            ),
            "scores-kept": lambda: [*self.out.rglob("scores.safetensors")],
            "sums-kept": lambda: [*self.out.glob("**/*sums")],
            "site-figures-kept": self._has_site_figures,
        }
        return checks[code]()

    def _has_no_scores(self):
        """An exact head is scored at the remaining sites alone."""
        current = self.out / self.witness.status["current"]
        files = self.witness.older(self.number, "scores")
        return not [f for f in files if self.witness.driver.name != "exact" or f.parent != current]
