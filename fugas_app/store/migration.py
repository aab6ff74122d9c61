"""Bring what an earlier release stored up to date, on opening. No file is changed.

Receipts are chained by their hashes, so they are upgraded on each reading.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from clients.common.errors import quoted
from fugas_app.settings.method_registry import RETIRED
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest import FORMAT_VERSION, Manifest
from fugas_app.store.manifest_entries import PROVEN, STILL_SEEN, LedgerRequest
from fugas_app.store.phase import PhaseFolder
from strategies import EXACT, FUGAS_PAPER, RETRAININGS, UNDO

_FINDINGS = {
    "not-measured": "forgetting itself was not measured",
    "partly-measured": "were not scored|neither counted nor scored",
    "no-planted-test": "memorised could go unseen",
    "weak-test": r"(?i)^the (tracer|canaries)\b.*(too little|cannot be read|are not those)"
    "|^canaries (speak only|say nothing)|canaries cannot stand for",
    "copies-found": "holds some of the same samples",
    "unmatched": "listed names matched no sample",
    "twins": "same values as rows",
    "vouched": "rests on the operator's word",
    "starting-point": "keeps whatever they had learnt|arrays first given to start|is from a folder",
    "pretrained": "is the operator's word",
    "column-scales": "centre and scale (come from all data|were taken before)",
    "column-kinds": "encoding and any list of classes",
    "subtraction": "^Whoever kept an earlier model",
    "uncleared-state": "could not be cleared before the retraining",
    "shaped-totals": "may have shaped (the sums|how the others)",
    "running-statistics": "have no sums, being statistics",
    "trusts-sites": "trusts the sites",
    "earlier-totals": "^The old sums less the new",
    "site-cache": "must delete its cache",
    "app-state": "keeps outside those arrays",
    "repartitioned": "^The sites have trained with num-partitions",
    "evidence-only": "^The audit is evidence",
    "canaries": "^Canaries are made-up",
    "looks": "^Each attempt is a chance",
    "copies": "no copy at another client|would go unnoticed|^Copies of its samples",
    "utility-unknown": "was not checked",
    "utility-fell": "serves the remaining sites less well",
    "missed-rounds": "may serve it less well",
    "told-poison": "^The method was told",
    "assumed-recipe": "^The settings of early",
    "earlier-unread": "^The data of request.* could not be looked for",
    "earlier-seen": "^The data of request(?!.* could not be looked for)",
    "pooled": "^The clients are shares of one data set",
}
"""Formats 1 to 3 gave a receipt's limits as sentences alone. These patterns find their codes."""
_NO_LIMIT = re.compile(
    "^The model was trained anew without|^The first weights were drawn anew"
    "|centre and scale were taken anew|^This could have been exact"
)
_RESTS_ON = {
    "The tracer's z is": "tracer",
    "The canaries' z is": "canaries",
    "Accuracy on the classes": "f_acc",
}
_NAME = re.compile(r'"(\\.|[^"\\])*"')


def upgraded_receipt(receipt: dict[str, Any]) -> dict[str, Any]:
    """Give a request's receipt of any format the `findings` of today's."""
    if "findings" in receipt or "audit" not in receipt:
        return receipt
    last, sentences, findings = receipt["audit"][-1], list(receipt["limits"]), []
    if receipt["method"]["name"] == EXACT and last["verdict"] != EXACT:
        sentences.append(last["reason"])
    for sentence in sentences:
        bare = _NAME.sub("", sentence)  # A client's name must not pass for a part of the sentence.
        codes = [code for code, pattern in _FINDINGS.items() if re.search(pattern, bare)]
        named = [client for client in receipt["forgotten"]["samples"] if quoted(client) in sentence]
        unknown = [] if _NO_LIMIT.search(bare) else ["further-limits"]
        findings += [{"code": code, "clients": named} for code in codes or unknown]
    if receipt["format-version"] == 1:  # It had no tracer, and exported the stored file as it was.
        findings.append({"code": "no-planted-test"})
        receipt["export-sha256"] = receipt["model-after"]["sha256"]
    if receipt["format-version"] < 3:
        findings.append({"code": "earlier-release"})
    last["rests_on"] = next((k for s, k in _RESTS_ON.items() if last["reason"].startswith(s)), None)
    return (
        {"account": [], "earlier-attempts": [], "earlier-requests": []}
        | receipt
        | {"findings": findings}
    )


def migrate(out: Path, manifest: Manifest) -> None:
    """Fill in what the manifest's format did not store."""
    if manifest.format_version < 2:
        _add_recipes_and_hashes(out, manifest)
    if manifest.format_version < 4:
        _leave_fugas_paper_unclipped(manifest)
        for name in RETIRED:  # Its options would be refused as unknown settings.
            (manifest.settings.model_extra or {}).pop(name, None)
        record = manifest.settings.record.model_copy(update={"sums": True})
        manifest.settings = manifest.settings.model_copy(update={"record": record})
        for request in manifest.ledger:
            request.scale = None  # An unfinished Retrain begins again, from its own weights.
            _add_verdict(out, manifest, request)
    manifest.format_version = FORMAT_VERSION


def _add_verdict(out: Path, manifest: Manifest, request: LedgerRequest) -> None:
    # The checkpoint of an earlier `fugas-undo` may be of a shrinking, which nothing can finish.
    if request.status == "pending" and request.method.name in (*RETIRED, UNDO):
        request.status = "abandoned"
    request.clean = request.method.name in RETRAININGS and manifest.settings.starts_clean
    files = (out / request.receipt_file, out / request.folder / ".receipt.json")
    for file in filter(Path.exists, files if request.closed else ()):
        with suppress(OSError, ValueError, KeyError, TypeError):  # `fugas verify` reports damage.
            if sha256_of(file) != request.receipt_sha256:
                continue
            receipt = upgraded_receipt(json.loads(file.read_bytes()))
            request.verdict = receipt["audit"][-1]["verdict"]
            request.sees = tuple(r["request"] for r in receipt["earlier-requests"] if r["seen"])
            if request.verdict in STILL_SEEN and not request.clean:
                request.sees += (request.number,)
            if request.verdict in PROVEN and not manifest.passes_over_unproven(request):
                request.proves = request.unlearned


def _leave_fugas_paper_unclipped(manifest: Manifest) -> None:
    """The method had no `clip` then, and the default would change a stored run's method."""
    methods = [*manifest.methods, *(request.method for request in manifest.ledger)]
    stored = [method.options for method in methods if method.name == FUGAS_PAPER]
    for options in (*stored, (manifest.settings.model_extra or {}).get(FUGAS_PAPER, {})):
        options["clip"] = 0


def _add_recipes_and_hashes(out: Path, manifest: Manifest) -> None:
    for training in manifest.trainings:  # It kept the settings of the last training only.
        training.recipes = {training.rounds_before + 1: manifest.settings.recipe()}
        training.assumed = training is not manifest.trainings[-1]
    # Its only hashes are those in the receipts. A receipt that is damaged gets none of its own.
    for request in (request for request in manifest.ledger if request.closed):
        with suppress(OSError, ValueError, KeyError, TypeError):
            receipt = json.loads((out / request.receipt_file).read_bytes())
            for model in (receipt["model-before"], receipt["model-after"]):
                manifest.hashes.setdefault(f"{model['folder']}/model.safetensors", model["sha256"])
            request.receipt_sha256 = sha256_of(out / request.receipt_file)
        if request.status == "done" and not PhaseFolder(out / request.before).model.exists():
            manifest.purged = request.number
