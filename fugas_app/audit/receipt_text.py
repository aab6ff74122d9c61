"""Put requests and receipts into sentences for the user."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clients.common.errors import quoted, quoted_list
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest, PurgeRecord
from fugas_app.store.purge import KINDS
from strategies import RETRAIN, RETRAININGS

Receipt = dict[str, Any]
_SUMMED_UP = {
    "accuracy": ("Retained accuracy", ".3f"),
    "rmse": ("Retained RMSE", ".4g"),
    "loss": ("Retained loss", ".3f"),
    "forget_loss": ("Loss on the forgotten data", ".3f"),
    "extraction_strength": ("Its extraction strength", ".2f"),
}
_TRY_AGAIN = (
    "Give the same command again for a stronger way, or to be sure, give fugas forget DIR "
    f"--method {RETRAIN}."
)


def _named(clients: Sequence[str], classes: Sequence[str], samples: Mapping[str, str]) -> str:
    kinds = (("client", clients), ("class", classes))
    parts = [f"{word} {quoted_list(names)}" for word, names in kinds if names]
    parts += [f"{which} of client {quoted(client)}" for client, which in samples.items()]
    return " and ".join(parts)


def subject(receipt: Receipt) -> str:
    """Name the data that a receipt is about, as in `client "3" and class "cat"`."""
    forgotten = receipt["forgotten"]
    samples = {client: f"{count} samples" for client, count in forgotten["samples"].items()}
    return _named(forgotten["clients"], forgotten["classes"], samples)


def subject_of(request: LedgerRequest | InboxRequest) -> str:
    """Name the data that a request is about, even if its lists have not been read yet."""
    removal, lists = request.removal, request.target.sample_lists
    samples = {client: f"the samples in {quoted(file)}" for client, file in lists.items()}
    samples |= {client: f"{len(marks)} samples" for client, marks in removal.samples.items()}
    return _named(removal.clients, removal.classes, samples)


def still_open(manifest: Manifest, without: LedgerRequest | None = None) -> list[str]:
    """Give a sentence for each request that the model has not honoured, apart from `without`."""
    return [
        f"The request for {subject_of(request)} is still open: the model has not unlearned it."
        for request in manifest.open_requests()
        if request is not without
    ]


def describe_purge(purge: PurgeRecord) -> str:
    """Say in one sentence what a purge deleted."""
    if not purge.closed:
        return f"Purge {purge.number} began at {purge.begun_at}, and was cut short."
    kinds = [words for kind, words in KINDS.items() if kind in purge.deleted]
    covered = f", for the requests up to number {purge.last_request}," if purge.last_request else ""
    return f"Purge {purge.number}{covered} deleted {', '.join(kinds)}."


def summary_of(status: str, verdict: str) -> str:
    """Give the sentence with which a receipt begins, so that "done" is not read as "forgotten"."""
    if status != "done":
        return "This attempt failed. Its model was not adopted, so the model in use is unchanged."
    found = {
        "exact": "and it is the head that would have been solved without the data",
        "forgotten": "and the audit, which saw the data before, no longer does",
        "inconclusive": "but it could not be shown that the data is gone",
    }
    return f"The new model was adopted, {found.get(verdict, 'but the audit still sees a trace')}."


def _advice(receipt: Receipt) -> str:
    ways = "Try more recovery (--set recover.rounds=20)"
    if receipt["method"]["name"] == RETRAIN:
        ways = f"The model may have needed this data. {ways}"
    else:
        ways += f", a gentler setting of the method, another method, or --method {RETRAIN}"
    by_loss = receipt["audit"][-1]["reason"].startswith("The loss")
    limit = "max-loss-rise" if by_loss else "max-accuracy-drop"
    return (
        f"{ways}; or accept the loss with --set audit.{limit}. The data already takes no part in "
        "training."
    )


def describe(receipt: Receipt, path: Path, again: str = _TRY_AGAIN) -> str:
    """Sum up a receipt in the lines with which a request ends. `again` says how to try again."""
    before, after = receipt["audit"][0], receipt["audit"][-1]
    ending = [*receipt["still-open"], f"Receipt: {path}"]
    if receipt["status"] == "rejected":
        refusal = f"the new model was not adopted. {after['reason']} {_advice(receipt)}"
        return "\n".join([refusal, *ending])
    lines = [f"Unlearned {subject(receipt)} with {receipt['method']['label']}."]
    lines += [
        f"Before that, request {attempt['request']} with {attempt['method']} ended "
        f"{attempt['verdict']}."
        for attempt in receipt.get("earlier-attempts", ())
    ]
    lines += receipt["account"]
    if covered := receipt["forgotten"]["training-samples"]:
        lines.append(f"That covered {covered:,} training samples.")
    for column, (name, form) in _SUMMED_UP.items():
        # A regression's losses have a unit that Retrain can change.
        if column in before and column in after and not ("loss" in column and "rmse" in after):
            lines.append(f"{name}: {before[column]:{form}} → {after[column]:{form}}.")
    for kind in [kind for kind in ("tracer", "canary") if f"{kind}_z" in after]:
        bound = after.get(f"{kind}_share_bound")
        lines.append(
            f"{kind.title()} z: {before[f'{kind}_z']:.2f} → {after[f'{kind}_z']:.2f} "
            f"(p = {after[f'{kind}_p']:.2g})."
            + (f" At most {bound:.0%} of the trace remains (95% bound)." if bound else "")
        )
    lines.append(f"Verdict: {after['verdict']}. {after['reason']}")
    if after["verdict"] in ("masked", "not-forgotten"):
        lines.append(
            "After a rebuild, that comes from its starting weights, from held-out data that is "
            "unlike the training data, or from chance."
            if receipt["method"]["name"] in RETRAININGS
            else f"The audit still sees the data. {again}"
        )
    return "\n".join([*lines, *(s for s in receipt["limits"][1:] if s != after["reason"]), *ending])
