"""The tracer's power beside its cost, by form of noise. Its one argument is a folder to work in."""

import sys
from collections.abc import Collection
from pathlib import Path
from statistics import fmean

from clients.protocol.instructions import Tally
from fugas_app.audit.probes import headline
from fugas_app.audit.probes.tracer import z_of
from fugas_app.operations import commands
from fugas_app.report.results import Row, write_csv
from fugas_app.store.phase import PhaseFolder

FORMS = ((0, 4), (0.25, 1), (0.25, 4), (0.5, 4))
COLUMNS = ("strength", "block", "accuracy", "mean_z", "least_z")


def row_of(strength: float, block: int, tallies: Collection[Tally]) -> Row:
    """Sum up one training as a row: its accuracy, and the clients' mean and least z."""
    zs = [z for tally in tallies if (z := z_of([tally.kept_trace])) is not None]
    power = {"mean_z": fmean(zs), "least_z": min(zs)} if zs else {}
    return {"strength": strength, "block": block} | headline(tallies) | power


def main(folder: Path) -> None:
    """Train once for each form of noise, and write tracer-noise.csv."""
    rows = []
    for strength, block in FORMS:
        out = folder / f"{strength}-{block}"
        form = {"tracer.strength": strength, "tracer.block": block, "train.measure-every": 0}
        commands.train("cifar10-traced", form | {"out": str(out)}, None)
        tallies = PhaseFolder(out / "training-1").scores().tallies
        rows.append(row_of(strength, block, tallies.values()))
    write_csv(folder / "tracer-noise.csv", COLUMNS, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
