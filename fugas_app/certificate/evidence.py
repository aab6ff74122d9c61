"""What the evidence on a request shows, and does not, in words for anyone."""

import math
from collections.abc import Iterator

from fugas_app.audit.findings import CATALOGUE, Finding, for_certificate
from fugas_app.audit.probes.base import MOST_LEFT
from fugas_app.audit.probes.tracer import ALARM, CLEAR
from fugas_app.audit.receipt_text import Receipt
from fugas_app.certificate.case import NOTHING_FOUND, Case, Statement
from fugas_app.store.manifest_entries import RETRAINED, STILL_SEEN, UNDECIDED
from strategies import EXACT, RETRAININGS

_PLANTED = {
    "tracer": "A faint secret pattern had been added to the records, for the model to pick up.",
    "canary": (
        "Secret made-up records had been mixed with the site's own. They stand in for its data as "
        "a whole, and test no real record."
    ),
}
_CHECKS = {"tracer": "tracer", "canary": "canaries"}
"""The key of each planted trace's check."""
_UNCHECKED = (
    "A site was away, so the new model has none of its records. It has yet to {}, and later models "
    "that it helps to train are covered only once it has."
)
_OF_ONE_LIST = ("unmatched", "twins")
_MAY_BE_IN_USE = {"copies-found", "vouched", "outlived", "repartitioned"}
"""The findings by which a retraining may have used the data after all."""


def _readings(case: Case, receipt: Receipt) -> Iterator[Statement]:
    before, after = receipt["audit"][0], receipt["audit"][-1]
    kinds = [k for k in _PLANTED if None not in (before.get(f"{k}_z"), after.get(f"{k}_z"))]
    for kind in kinds:
        then, now = before[f"{kind}_z"], after[f"{kind}_z"]
        text = (
            f"{_PLANTED[kind]} The signal in the model was {then:.1f} before, and {now:.1f} after."
        )
        if then <= CLEAR:
            text += " It was too weak from the start to show a removal."
        yield Statement(f"{kind}-reading", text)
    if kinds:
        yield Statement(
            "usual-range",
            f"Without the data, the signal is nearly always between -{ALARM} and {ALARM}.",
        )
    if case.verdict != "forgotten":
        return
    if vouching := [k for k in kinds if after["rests_on"] == _CHECKS[k]]:
        kind = vouching[0]
        # With several attempts or two signals, only the verdict's own bound allows for the choice.
        alone = len(kinds) == 1 and case.attempt and case.attempt.looks == 1
        bound = after.get(f"{kind}_share_bound") if alone else None
        most = math.ceil(100 * (MOST_LEFT if bound is None else bound))
        which = {"tracer": "the pattern's", "canary": "the made-up records'"}[kind]
        yield Statement("bound", f"With 95% confidence, at most {most}% of {which} signal is left.")
    elif after["rests_on"] == "f_acc":
        yield Statement(
            "class-test",
            "The model used to recognise the kinds of record that only this data had, and no "
            "longer does. The result speaks for that test alone.",
        )
    else:
        yield Statement(
            "other-test",
            "One test could clearly tell the earlier model from one that never saw this data, and "
            "cannot tell the new one. The result speaks for that test alone.",
        )


def _of_a_trained_model(case: Case, receipt: Receipt) -> Iterator[Statement]:
    retrained = receipt["method"]["name"] in RETRAININGS
    is_doubted = any(f["code"] in _MAY_BE_IN_USE and _is_own(case, f) for f in receipt["findings"])
    if retrained and not (is_doubted or case.verdict in STILL_SEEN):
        yield Statement(
            "left-out",
            "The new training did not use this data. That is known from how the model was made, "
            "and does not depend on a test.",
        )
    if case.verdict == RETRAINED:
        return
    yield from _readings(case, receipt)
    if case.verdict in UNDECIDED:
        text = (
            "The tests could not show that the data's influence is gone. Assume that some remains."
        )
        doubt = "It is not certain that the data's influence is gone, for the reasons below."
        yield Statement("not-shown", doubt if retrained else text)
    elif case.verdict in STILL_SEEN:
        cause = (
            "The data may have got back into the new training, or be in its starting point."
            if retrained
            else "Assume that the model still holds some of what it learnt from it."
        )
        yield Statement("seen", f"A test still picked this data out. {cause}")


def shown(case: Case) -> Iterator[Statement]:
    """Say what the evidence shows."""
    if not (case.receipt and case.adopted):
        text = "Nothing here shows that the data is gone from the model."
        if case.honoured_by is None:
            text += " Assume that it still holds what it learnt from that data."
        yield Statement("nothing-shown", text)
    elif case.outcome == NOTHING_FOUND:
        text = "The new model uses no record under that id. Records under any other are still used."
        yield Statement("none-used", text)
    elif case.verdict == EXACT:
        yield Statement(
            "same-model",
            "The new model is the very one that would have been calculated had this data never "
            "been there. That follows from the calculation, and does not depend on a test.",
        )
    elif case.receipt["method"]["name"] == EXACT:
        text = "The calculation left this data out, but there is cause for doubt, as given below."
        yield Statement("exact-in-doubt", text)
    else:
        yield from _of_a_trained_model(case, case.receipt)
    if case.seen_elsewhere:
        yield Statement(
            "seen-elsewhere",
            "Another test on record found signs of this data, or of data that overlaps with it, "
            "and no test since has shown all of them to be gone.",
        )


def _is_own(case: Case, found: Finding) -> bool:
    """The receipt of a retraining also speaks of the lists of other people's requests."""
    if case.is_person_removed and found["code"] in (*_MAY_BE_IN_USE, "shaped-totals"):
        return False
    if found["code"] not in _OF_ONE_LIST:
        return True
    lists = (asked for asked in case.manifest.inbox if asked.name == found.get("notice"))
    is_same = all(case.removal.overlaps(asked.removal) for asked in lists)
    return is_same and bool(case.removal.samples.keys() & found["clients"])


def _from_the_findings(case: Case, receipt: Receipt) -> Iterator[Statement]:
    findings, settings = list(receipt["findings"]), case.manifest.settings
    if receipt["format-version"] < 4:  # Those named the first weights only after a rebuild.
        if not settings.starts_clean or settings.weights or settings.is_pretrained:
            findings.append({"code": "pretrained" if settings.starts_clean else "starting-point"})
        if receipt["format-version"] == 1 and case.manifest.scaling:
            findings.append({"code": "column-scales"})
    said = {}
    for found in findings:
        if _is_own(case, found) and (text := for_certificate(found)):
            said[found["code"]] = text
    yield from map(Statement._make, said.items())


def _of_an_id(case: Case) -> Iterator[Statement]:
    manifest, person = case.manifest, case.person
    if person is None:
        if case.removal.people and case.asked.target:
            yield Statement("unchecked", _UNCHECKED.format("read the list"))
        return
    if not person.is_checked and person.unasked(manifest.staying()):
        yield Statement("unchecked", _UNCHECKED.format("confirm that the id is right"))
    if any(seen.look_alikes for seen in person.sightings.values()):
        yield Statement(
            "look-alikes",
            "Some records have an id that differs only in capitals, spaces or zeros. They were "
            "taken to be someone else's, and are still used.",
        )
    text = "Records under another id are not covered."
    if not person.everywhere:
        text = "Records at another site, or under another id, are not covered."
        own, staying = manifest.clients[person.site].holding, manifest.staying() - {person.site}
        others = (manifest.clients[client].holding for client in staying)
        if own and any(other and own.resembles(other.sketch) for other in others):
            yield Statement("copies-found", str(CATALOGUE["copies-found"].certificate))
    yield Statement("other-ids", text)


def not_shown(case: Case) -> Iterator[Statement]:
    """Say what the evidence leaves open."""
    if not (case.receipt and case.adopted):
        return
    if case.verdict == "forgotten":
        text = "Tests are evidence, not proof. They cannot rule out a trace of a single record."
        yield Statement("no-proof", text)
    if case.attempt and case.manifest.passes_over_unproven(case.attempt):
        yield Statement(
            "earlier-part",
            "Some of this data may have been left to earlier work, which tests did not confirm.",
        )
    yield from _from_the_findings(case, case.receipt)
    yield from _of_an_id(case)
    if case.removal.clients or case.removal.samples:
        text = "Copies of the same records at another site are not covered, and could go unnoticed."
        yield Statement("copies", text)
    is_partial = case.removal.is_partial
    if case.receipt["format-version"] < 3 and case.manifest.settings.tracer.strength and is_partial:
        text = (
            "That release's test pattern could carry a faint trace of rare values in the records."
        )
        yield Statement("earlier-tracer", text)
