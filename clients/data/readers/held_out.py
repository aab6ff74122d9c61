"""Tell a test part with real labels from one whose labels are hidden, as in a competition."""

from collections.abc import Collection, Iterable

from clients.common.errors import quoted
from clients.data.site import Site

_ENOUGH = 20
"""So many held-out samples with one label are no accident."""


def labels_are_hidden(train: Iterable[str], test: Collection[str]) -> bool:
    """Tell whether a test part's distinct labels are one placeholder, such as -1 or "unknown"."""
    known = {label.casefold().rstrip(".") for label in train}
    return len(test) == 1 and not any(label.casefold().rstrip(".") in known for label in test)


def unused_warning(part: str) -> str:
    """Say that a part of the data is passed over."""
    return f"{part} has no labels, so it is not used."


def placeholder_warnings(site: Site) -> tuple[str, ...]:
    """Warn of held-out labels that may be placeholders, though they could be classes."""
    if site.holds_out:
        return ()
    train, test = site.train.counts(), site.test.counts()
    if len(test) == 1 < len(train) and len(site.test) >= _ENOUGH:
        return (
            f"Every held-out sample has the label {quoted(*test)}. If that stands in for hidden "
            "labels, accuracy means nothing: remove the test part.",
        )
    if "-1" in test and "-1" not in train:
        return (
            f'{test["-1"]:,} held-out samples have the label "-1", which no training sample has. '
            "It counts as a class. If it means that they have no label, remove them.",
        )
    return ()
