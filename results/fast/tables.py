"""Sum up fast.csv and in-a-row.csv, and hold each regime against the goals."""

import tomllib
from pathlib import Path
from statistics import fmean, median

from fugas_app.report.results import Row, read_csv
from fugas_app.report.tables import markdown

FOLDER = Path(__file__).parent
REGIMES = tomllib.loads((FOLDER / "regimes.toml").read_text(encoding="utf-8"))
SEEDS = [0, 1, 2]
_HEADINGS = ["Regime", "Rounds", "Last quarter", "Retrain", "fast-retrain", "Work", "Its rounds"]
_HEADINGS += ["Server step", "Work", "Cut short", "Momentum", "Misses"]


class Regime:
    """One regime's rows. A missing seed is an error, so none can be left out."""

    def __init__(self, name: str, rows: list[Row]) -> None:
        self.name, self._rows = name, [row for row in rows if row["run"] == name]
        if [row["seed"] for row in self._of("fast-retrain")] != SEEDS:
            raise ValueError(f"fast.csv lacks a seed of {name}")
        self.measure = next(key for key in ("loss", "accuracy") if key in self._rows[0])
        entry = REGIMES["regimes"][name]
        (data,) = entry.keys() - {"unseen"}
        server = entry[data].get("train", {}).get("server", "fedavg")
        self.is_long = server == "fedavg" and self.mean("retrain", "rounds") >= 100
        """Whether it had 100 rounds or more of FedAvg."""

    def _of(self, method: str) -> list[Row]:
        return [row for row in self._rows if row["method"] == method]

    def mean(self, method: str, column: str) -> float:
        """A column's mean over the seeds."""
        return fmean(row[column] for row in self._of(method))

    def works(self, method: str) -> list[float]:
        """For each seed, the method's samples as a share of Retrain's."""
        pairs = zip(self._of(method), self._of("retrain"), strict=True)
        return [own["samples_processed"] / whole["samples_processed"] for own, whole in pairs]

    def _change(self, now: float, then: float) -> float:
        return now / then - 1 if self.measure == "loss" else now - then

    def gap(self, method: str) -> float:
        """The accuracy less Retrain's, or the share by which the loss exceeds Retrain's."""
        return self._change(*(self.mean(each, self.measure) for each in (method, "retrain")))

    def _shown(self, change: float) -> str:
        return f"{change:+.1%}" if self.measure == "loss" else f"{change:+.3f}"

    def cells(self) -> list[str]:
        """Its line of the table."""
        gap, works = self.gap("fast-retrain"), self.works("fast-retrain")
        misses = {
            "utility": gap > 0.03 if self.measure == "loss" else gap < -0.01,
            "work": round(max(works), 2) > (0.5 if self.is_long else 1.5),
            "rounds": self.is_long
            and self.mean("fast-retrain", "rounds") >= self.mean("retrain", "rounds"),
        }
        last = self._change(*(self.mean("original", key) for key in (self.measure, "earlier")))
        return [
            self.name + (" *" if REGIMES["regimes"][self.name].get("unseen") else ""),
            f"{self.mean('retrain', 'rounds'):.0f}",
            self._shown(last),
            f"{self.mean('retrain', self.measure):.3f}" + (" (loss)" * (self.measure == "loss")),
            self._shown(gap),
            f"{fmean(works):.0%}",
            f"{self.mean('fast-retrain', 'rounds'):.0f}",
            self._shown(self.gap("server step")),
            f"{fmean(self.works('server step')):.0%}",
            *(self._shown(self.gap(method)) for method in ("cut short", "momentum")),
            ", ".join(goal for goal, missed in misses.items() if missed),
        ]


def regimes() -> list[Regime]:
    """Read every regime of regimes.toml from fast.csv."""
    rows = read_csv(FOLDER / "fast.csv")
    return [Regime(name, rows) for name in REGIMES["regimes"]]


def table() -> str:
    """Return one line for each regime, with the means over its seeds."""
    return markdown([_HEADINGS, *(regime.cells() for regime in regimes())])


def work(method: str) -> str:
    """Describe the method's work in the single runs that followed a long training by FedAvg."""
    works = [share for regime in regimes() if regime.is_long for share in regime.works(method)]
    return f"{median(works):.0%} in the median of {len(works)} runs, and {max(works):.0%} at most"


def in_a_row() -> str:
    """Return the table of the last of twenty requests, by seed."""
    rows, lines = read_csv(FOLDER / "in-a-row.csv"), []
    for seed in SEEDS:
        *fast, retrain = (row for row in rows if row["seed"] == seed)
        accuracies = (f"{row['accuracy']:.3f}" for row in (retrain, fast[-1]))
        share = fast[-1]["samples_processed"] / retrain["samples_processed"]
        lines.append([str(seed), *accuracies, f"{share:.0%}"])
    return markdown([["Seed", "Retrain", "The 20th request", "Its work"], *lines])
