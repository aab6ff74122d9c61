"""What the verdicts, and the columns of a comparison's table, mean in plain words."""

from collections.abc import Iterator, Sequence

from fugas_app.report.results import Line

VERDICTS = {
    "retrained": "trained anew from clean weights, in rounds that never used the data",
    "exact": "the same bits as a head that was solved without the data",
    "forgotten": "like a model that never saw the data, as far as these probes can tell",
    "backdoor-removed": "the backdoor is gone, but no probe could show that the data is",
    "class-removed": "the class is no longer named, but no probe could show that its data is gone",
    "masked": "the data looks gone in one check, but another check still sees it",
    "not-forgotten": "the main check still sees the data",
    "damaged": "the model serves the retained clients clearly worse",
    "inconclusive": "the probes cannot tell, or there are too few samples",
}
_PLAIN_ENOUGH = ("forgotten", "not-forgotten", "inconclusive")
_COLUMNS = {
    "Stage": "before the request, after the method, and after some more training",
    "Accuracy": "on the held-out data of the clients that stay",
    "U-LiRA AUC": "at 0.5, an attacker cannot tell who was in the data (95% interval)",
    "TPR at 1%": "the share of them that it finds, at 1% false alarms",
    "ASR": "how often the leaving client's backdoor still works. Lower is better",
    "Tracer z": "within ±2.5, the model shows no trace of the data",
    "Canary z": "within ±2.5, the model shows no trace of the client",
    "JS to Retrain": "how far its answers are from those of a full retraining",
    "MIA AUC": "at 0.5, an attacker cannot tell which samples it trained on",
    "Verdict": "what these tests can see. The report gives each one's reason",
}
_NOTES = {"told the poison": "as in its paper, it was told which samples were poisoned"}


def legend(columns: Sequence[str], lines: Sequence[Line]) -> Iterator[str]:
    """Explain these columns, the verdicts in them, and which methods diverged or were helped."""
    yield from (f"{column}: {_COLUMNS[column]}." for column in columns if column in _COLUMNS)
    given = {word for line in lines for word in line.verdicts()}.difference(_PLAIN_ENOUGH)
    yield from (f"  {word}: {text}." for word, text in VERDICTS.items() if word in given)
    notes = ((line.name, note) for line in lines for note in line.notes())
    yield from sorted({f"{name}: {_NOTES.get(note, note)}." for name, note in notes})
