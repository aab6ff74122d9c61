"""Put requests and receipts into sentences for the user."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import EVERY_SITE
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import DAMAGED, PROVEN, STILL_SEEN, LedgerRequest, PurgeRecord
from fugas_app.store.purge import KINDS
from strategies import CERTAIN_METHODS

Receipt = dict[str, Any]
_SUMMED_UP = {
    "accuracy": ("Retained accuracy", ".3f"),
    "rmse": ("Retained RMSE", ".4g"),
    "loss": ("Retained loss", ".3f"),
    "forget_loss": ("Loss on the forgotten data", ".3f"),
    "extraction_strength": ("Its extraction strength", ".2f"),
}


def _named(
    clients: Sequence[str], classes: Sequence[str], samples: Mapping[str, str], people: int = 0
) -> str:
    kinds = (("client", clients), ("class", classes))
    parts = [f"{word} {quoted_list(names)}" for word, names in kinds if names]
    parts += [f"{which} of client {quoted(client)}" for client, which in samples.items()]
    parts += [f"{people:,} {'person' if people == 1 else 'people'}"] if people else []
    return " and ".join(parts)


def subject(receipt: Receipt) -> str:
    """Name the data that a receipt is about, as in `client "3" and class "cat"`."""
    forgotten = receipt["forgotten"]
    samples = {client: f"{count} samples" for client, count in forgotten["samples"].items()}
    return _named(forgotten["clients"], forgotten["classes"], samples, forgotten.get("people", 0))


def subject_of(request: LedgerRequest | InboxRequest) -> str:
    """Name the data that a request is about, even if its lists have not been read yet."""
    removal, lists = request.removal, request.target.sample_lists
    if request.target.person:
        sites = removal.people.keys() - {EVERY_SITE}
        return f"a person at {quoted_list(sites)}" if sites else "a person"
    people = 0 if request.target else sum(map(len, removal.people.values()))
    samples = {client: f"the samples in {quoted(file)}" for client, file in lists.items()}
    samples |= {client: f"{len(marks)} samples" for client, marks in removal.samples.items()}
    return _named(removal.clients, removal.classes, samples, people)


def still_open(manifest: Manifest, without: LedgerRequest | None = None) -> list[str]:
    """Give a sentence for each request that the model has not honoured, apart from `without`."""
    seen, sentences, people = manifest.still_seen(), [], 0
    for request in manifest.open_requests():
        if isinstance(request, InboxRequest) and request.person and request.person.problem:
            name = quoted(request.reference) if request.reference else request.name
            sentences.append(f"The request {name} is still open: {request.person.problem}")
        elif request.target.person:
            people += 1
        elif request is not without:
            why = (
                "the audit still sees its data"
                if request in seen
                else "the model has not unlearned it"
            )
            sentences.append(f"The request for {subject_of(request)} is still open: {why}.")
    if people:
        sentences.append(f"The model has yet to unlearn {_named((), (), {}, people)}.")
    return sentences


def describe_purge(purge: PurgeRecord) -> str:
    """Say in one sentence what a purge deleted."""
    if not purge.closed:
        return f"Purge {purge.number} began at {purge.begun_at}, and was cut short."
    kinds = [words for kind, words in KINDS.items() if kind in purge.deleted]
    covered = f", for the requests up to number {purge.last_request}," if purge.last_request else ""
    return f"Purge {purge.number}{covered} deleted {', '.join(kinds) or 'nothing'}."


def summary_of(verdict: str, harm: str | None = None) -> str:
    """Give the sentence with which a receipt begins, so that "done" is not read as "forgotten"."""
    if verdict == DAMAGED:
        return "This attempt failed. Its model was not adopted, so the model in use is unchanged."
    found = {
        "retrained": "and it was trained anew without the data",
        "exact": "and it is the head that would have been solved without the data",
        "forgotten": "and the audit, which saw the data before, no longer does",
        "backdoor-removed": "and the backdoor is gone, but no test showed that the data is",
        "class-removed": "and no longer names the class, but no test showed that the data is gone",
        "inconclusive": "but it could not be shown that the data is gone",
    }
    text = f"The new model was adopted, {found.get(verdict, 'but the audit still sees a trace')}."
    return f"{text} It serves the retained clients less well. {harm}" if harm else text


def _what_next(receipt: Receipt, in_app: bool) -> str:
    after = receipt["audit"][-1]
    if receipt["verdict"] in PROVEN:
        is_kept = not receipt["purges-old-models"]
        return "The old models are kept. To delete them, run fugas purge." if is_kept else ""
    lead = "The request stays open. " if receipt["verdict"] in (DAMAGED, *STILL_SEEN) else ""
    if receipt["method"]["name"] in CERTAIN_METHODS:
        return f"{lead}Mend the cause, and make the request again."
    way = "call forget again with no method" if in_app else "run it again with no --method"
    text = f"{lead}For a certain removal, {way}."
    if receipt["verdict"] == DAMAGED and after["rests_on"] and not in_app:
        limit = "max-loss-rise" if after["rests_on"] == "loss" else "max-accuracy-drop"
        text += f" Or try --set recover.rounds=20, or accept the loss with --set audit.{limit}."
    return text


def describe(receipt: Receipt, path: Path, in_app: bool = False) -> str:
    """Sum up a receipt in the lines with which a request ends."""
    before, after = receipt["audit"][0], receipt["audit"][-1]
    ending = [*filter(None, [_what_next(receipt, in_app)]), *receipt["still-open"]]
    ending.append(f"Receipt: {path}")
    if receipt["status"] == "rejected":
        return "\n".join([f"the new model was not adopted. {after['reason']}", *ending])
    lines = [
        f"Unlearned {subject(receipt)} with {receipt['method']['label']}.",
        *receipt["account"],
    ]
    if covered := receipt["forgotten"]["training-samples"]:
        lines.append(f"That covered {covered:,} training samples, beside any held-out ones.")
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
    lines += [limit for limit in receipt["limits"] if limit not in after["reason"]]
    return "\n".join([*lines, *ending])
