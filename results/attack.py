"""Look for the FUGAS paper's backdoor on a small task: `python -m results.attack DIR [KEY=VALUE]`.

A clean model is trained once. Each attack then runs on from it, as if it began in those rounds.
"""

import sys
from itertools import product
from pathlib import Path
from typing import Any

import fugas_app
from fugas_app.audit.probes import headline
from fugas_app.report.results import write_csv
from fugas_app.settings.loading import parse_assignments
from fugas_app.store.phase import PhaseFolder

SMALL = {"seeds": 100, "train.rate": 0.003, "train.momentum": 0.9, "train.measure-every": 0}
"""A client has 0.3 of the steps that it has in the paper, so the rate is about 3 times its rate."""
KEYS = ("rounds", "shift", "size", "share", "boost")
ATTACKS = [
    *product([1], [0, 5], [4], [0.8], [1, 4, 6, 8, 10]),
    *product([3], [0, 5], [4], [0.8], [3, 6]),
    *product([6, 10], [0], [4], [0.8], [3, 4]),
    *product([1], [0], [8, 12], [0.5, 0.8], [3, 5]),
    *product([1], [0], [9, 10], [0.8], [3.5, 4]),
]


def measured(out: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Train with these settings, and return the final model's accuracy and ASR."""
    fugas_app.train("cifar10-iid", settings, out)
    return headline(PhaseFolder(out / "training-1").scores().tallies.values())


def main() -> None:
    """Train the clean model, try every attack on it, and write attack.csv."""
    folder, settings = Path(sys.argv[1]).resolve(), SMALL | parse_assignments(sys.argv[2:])
    rows = [{"rounds": 0} | measured(folder / "clean", settings)]
    settings |= {"weights": PhaseFolder(folder / "clean/training-1").model, "backdoor.plant": True}
    for values in ATTACKS:
        attack = dict(zip(KEYS, values, strict=True))
        changes = {f"{'train' if k == 'rounds' else 'backdoor'}.{k}": v for k, v in attack.items()}
        rows.append(attack | measured(folder / "-".join(map(str, values)), settings | changes))
    write_csv(folder / "attack.csv", list(rows[-1]), rows)


if __name__ == "__main__":
    main()
