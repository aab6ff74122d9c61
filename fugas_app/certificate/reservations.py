"""What the evidence on a request does not show.

A receipt of any release gives its limits as sentences, which name clients. Each is recognised
here, and put into plain words that name nobody. One that is not recognised is counted, so that a
new limit can never drop out of a certificate unnoticed.
"""

import re
from collections.abc import Iterator

from clients.common.errors import quoted
from clients.protocol.instructions import Removal
from fugas_app.audit.receipt_text import Receipt
from fugas_app.certificate.case import Case, Statement
from fugas_app.store.attempts import since_retrain, verdict_of
from strategies import EXACT

_PLAIN = {
    "not-measured": (
        "forgetting itself was not measured",
        "The new model was not tested on all of this data, which was not available for a test.",
    ),
    "partly-measured": (
        "were not scored|neither counted nor scored",
        "Some records could not be tested, since they had been deleted or their site was away.",
    ),
    "no-planted-test": (
        "memorised could go unseen",
        "No test signal had been planted in the data, so tests could miss much of what is left.",
    ),
    "weak-test": (
        r"(?i)^the (tracer|canaries)\b.*(too little|cannot be read|are not those)"
        "|^canaries (speak only|say nothing)|canaries cannot stand for",
        "A planted test signal could not speak for all of this data.",
    ),
    "copies-found": (
        "holds some of the same samples",
        "Another site holds some of the same records, and the model still learns from those.",
    ),
    "unmatched": (
        "listed names matched no sample",
        "Some names on the site's list matched no record, and were taken as deleted. If they were "
        "mistyped, those records are still used.",
    ),
    "twins": (
        "same values as rows",
        "Other records at the site have the same values as listed ones, and are still used.",
    ),
    "vouched": (
        "rests on the operator's word",
        "That no site still holds removed records in another form rests on the operator's word.",
    ),
    "starting-point": (
        "keeps whatever they had learnt|arrays first given to start|is from a folder",
        "The model began from a starting point that the operator supplied. Whatever that had "
        "learnt of this data is not removed.",
    ),
    "pretrained": (
        "is the operator's word",
        "The model builds on a ready-made one. Whether that ever saw this data was not checked.",
    ),
    "column-scales": (
        "centre and scale (come from all data|were taken before)",
        "Rough figures for the typical size of each value were worked out before the request, and "
        "may reflect this data. They stay in the model.",
    ),
    "column-kinds": (
        "encoding and any list of classes",
        "The way in which values and labels are coded was agreed before the request, and stays.",
    ),
    "subtraction": (
        "^Whoever kept an earlier model",
        "Anyone who kept an earlier model, as a site can, may learn much of what this data added "
        "by comparing it with the new one.",
    ),
    "uncleared-state": (
        "could not be cleared before the retraining",
        "The operator's training program may have carried something over from an earlier try.",
    ),
    "shaped-totals": (
        "may have shaped (the sums|how the others)",
        "This data may have shaped the way in which a site prepares its other records.",
    ),
    "running-statistics": (
        "have no sums, being statistics",
        "Some of the model's numbers, such as running averages, were not corrected directly.",
    ),
    "trusts-sites": (
        "trusts the sites",
        "The calculation trusts each site to have added up what it says it did.",
    ),
    "earlier-totals": (
        "^The old sums less the new",
        "Anyone who kept a site's earlier totals, as in a backup, can learn much about the removed "
        "records by comparing them with the new ones.",
    ),
    "site-cache": (
        "must delete its cache",
        "The site must itself delete the working copy that it made of its data.",
    ),
}
"""By code: a pattern of the receipts' sentences, and what the certificate says in their place."""
_OF_ONE_SITE = ("unmatched", "twins")
_SAID_ELSEWHERE = (
    "^The audit is evidence",
    "^Canaries are made-up",
    "^Each attempt is a chance",
    "^The model was trained anew without this data|^The first weights were drawn anew",
    "no copy at another client|would go unnoticed|^Copies of its samples",
    "^The target's coarse centre and scale were taken anew",
)
_NO_CONCERN = (
    "accuracy was not checked|harm to the remaining sites was not checked",
    "may serve it less well|serves the remaining sites less well",
    "^The method was told which samples were poisoned",
    "^The settings of early trainings",
    "^This could have been exact",
    "^The data of request",
    "^The clients are shares of one data set",
)
_NAME = re.compile(r'"(\\.|[^"\\])*"')


def _recognised(case: Case, sentence: str) -> set[str] | None:
    """Return the codes for a sentence of a receipt, or None if it is not known."""
    bare = _NAME.sub("", sentence)  # A client's name must not pass for a part of the sentence.
    codes = {code for code, (pattern, _) in _PLAIN.items() if re.search(pattern, bare)}
    if not codes and not re.search("|".join((*_SAID_ELSEWHERE, *_NO_CONCERN)), bare):
        return None
    # The receipt of a rebuild also speaks of the lists of other people's requests.
    is_own = any(quoted(client) in sentence for client in case.removal.samples)
    return codes if is_own else codes - {*_OF_ONE_SITE}


def _from_the_receipt(case: Case, receipt: Receipt) -> Iterator[Statement]:
    sentences = list(receipt["limits"])
    if receipt["method"]["name"] == EXACT and case.verdict != EXACT:
        sentences.append(receipt["audit"][-1]["reason"])
    found = [_recognised(case, sentence) for sentence in sentences]
    codes = {code for known in found for code in known or ()}
    settings = case.manifest.settings  # A receipt names the starting point only after a rebuild.
    if not settings.starts_clean:
        codes.add("starting-point")
    elif settings.weights or settings.is_pretrained:
        codes.add("pretrained")
    if receipt["format-version"] == 1:  # It had neither the tracer nor these two sentences.
        codes |= {"no-planted-test", *(["column-scales"] if case.manifest.scaling else [])}
    yield from (Statement(code, text) for code, (_, text) in _PLAIN.items() if code in codes)
    if unknown := found.count(None):
        yield Statement(
            "further-limits",
            f"The operator's receipt has further reservations ({unknown}), which may name others "
            "and are not repeated here. Ask the operator about them.",
        )


def _may_cover(first: Removal, second: Removal) -> bool:
    """A class may have records at any site."""
    return second.overlaps(first) or bool(first.classes and (second.clients or second.samples))


def _rests_on_unproven_work(case: Case) -> bool:
    """An attempt passes over data that is unlearned already, even if no test vouched for that."""
    attempt, manifest = case.attempt, case.manifest
    if attempt is None or attempt.started_over or attempt.method.name == EXACT:
        return False
    before = manifest.model_copy(update={"ledger": manifest.ledger[: attempt.number - 1]})
    if not case.removal - before.forgotten():  # A repeated request tests all of its data again.
        return False
    unproven = Removal()
    for earlier in (request for request in since_retrain(before) if request.status == "done"):
        if verdict_of(case.out, earlier) == "forgotten":
            unproven -= earlier.unlearned
        else:
            unproven |= earlier.unlearned
    return _may_cover(case.removal, unproven) or _may_cover(unproven, case.removal)


def not_shown(case: Case) -> Iterator[Statement]:
    """Say what the evidence leaves open."""
    if not (case.receipt and case.adopted):
        return
    if case.verdict == "forgotten":
        text = "Tests are evidence, not proof. They cannot rule out a trace of a single record."
        yield Statement("no-proof", text)
    if _rests_on_unproven_work(case):
        yield Statement(
            "earlier-part",
            "Some of this data may have been left to earlier work, which tests did not confirm.",
        )
    yield from _from_the_receipt(case, case.receipt)
    if case.removal.clients or case.removal.samples:
        text = "Copies of the same records at another site are not covered, and could go unnoticed."
        yield Statement("copies", text)
    if case.receipt["format-version"] < 3:
        text = "An earlier release of the software did this work, and checked and recorded less."
        if case.manifest.settings.tracer.strength and (
            case.removal.samples or case.removal.classes
        ):
            text += " Its test pattern could carry a faint trace of rare values in removed records."
        yield Statement("earlier-release", text)
