"""What averaging LoRA's factors separately costs, in the first rounds. Usage: lora.py BANKING77"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fugas_app
from fugas_app.report.results import write_csv
from fugas_app.store.phase import PhaseFolder, SeedFolder
from strategies import Continue, RoundUpdates, Vector


class Measuring(Continue):
    """FedAvg, noting ‖mean(B)·mean(A) − mean(BA)‖ as a share of the round's change in BA."""

    def _products(self, update: Vector) -> Vector:
        layers = dict(zip(self.plan.layers, self.layout.minus(self.current, update), strict=True))
        pairs = (
            (layers[name.replace("lora_A", "lora_B")], a)
            for name, a in layers.items()
            if "lora_A" in name
        )
        return np.concatenate([(b @ a).ravel() for b, a in pairs])

    def step(self, updates: RoundUpdates) -> Vector:
        rows, step = updates.retained, updates.retained.weighted_mean()
        exact = sum(
            share * self._products(row) for share, row in zip(rows.shares, rows, strict=True)
        )
        error, change = self._products(step) - exact, exact - self._products(0 * step)
        updates.notes["error"] = float(np.linalg.norm(error) / np.linalg.norm(change))
        return step


def main(folder: str) -> None:
    """Run two rounds of FedAvg on BANKING77, and write each round's error to lora.csv."""
    settings = {
        "data.path": folder,
        "data.train-size": 2000,
        "data.test-size": 20,
        "backdoor.plant": False,
    }
    settings |= {
        "train.rounds": 0,
        "unlearn.rounds": 2,
        "audit.relapse-rounds": 0,
        "audit.samples": 0,
    }
    with tempfile.TemporaryDirectory() as out:
        label = fugas_app.compare("banking77", [Measuring], settings, out)[-1]["method"]
        rows = PhaseFolder(SeedFolder(Path(out), 0).method(label) / "unlearned").rows()
    write_csv(Path(__file__).with_name("lora.csv"), ("round", "error"), rows)


if __name__ == "__main__":
    main(sys.argv[1])
