"""What the evidence on a request shows, in words that need no knowledge of machine learning."""

import math
from collections.abc import Iterator

from fugas_app.audit.probes.base import MOST_LEFT
from fugas_app.audit.probes.tracer import ALARM, CLEAR
from fugas_app.audit.receipt_text import Receipt
from fugas_app.certificate.case import Case, Statement
from fugas_app.store.attempts import STILL_SEEN
from strategies import EXACT, RETRAININGS

_PLANTED = {
    "tracer": "A faint secret pattern had been added to the records, for the model to pick up.",
    "canary": (
        "Secret made-up records had been mixed with the site's own. They stand in for its data as "
        "a whole, and test no real record."
    ),
}
_RESTS_ON = {"tracer": "The tracer's z is", "canary": "The canaries' z is"}
"""How the reason of a verdict `forgotten` begins, if that test vouched."""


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
    if vouching := [k for k in kinds if after["reason"].startswith(_RESTS_ON[k])]:
        kind = vouching[0]
        # With several attempts or two signals, only the verdict's own bound allows for the choice.
        alone = len(kinds) == 1 and case.attempt and case.attempt.looks == 1
        bound = after.get(f"{kind}_share_bound") if alone else None
        most = math.ceil(100 * (MOST_LEFT if bound is None else bound))
        which = {"tracer": "the pattern's", "canary": "the made-up records'"}[kind]
        yield Statement("bound", f"With 95% confidence, at most {most}% of {which} signal is left.")
    elif after["reason"].startswith("Accuracy on the classes"):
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
    if retrained:
        yield Statement(
            "left-out",
            "The new training did not use this data. That is known from how the model was made, "
            "and does not depend on a test.",
        )
    yield from _readings(case, receipt)
    if case.verdict == "inconclusive":
        text = "The tests could not show that the data's influence is gone."
        yield Statement("not-shown", text if retrained else f"{text} Assume that some remains.")
    elif case.verdict in STILL_SEEN:
        cause = (
            "After a new training, that can come from the model's starting point, from records "
            "that are unusual in themselves, or from chance."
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
