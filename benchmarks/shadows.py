"""The cost of U-LiRA's shadow trainings."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from fugas_app.launch.processes import private_folder

SETTINGS = {"model": "mlp", "clients": 4, "data.train-size": 800, "data.test-size": 2000}
SETTINGS |= {"train.rounds": 100, "train.measure-every": 0, "unlearn.measure-every": 0}
SETTINGS |= {"recover.rounds": 0, "backdoor.plant": "false", "audit.second-retrain": "false"}


def shadows(data: Path) -> Iterator[str]:
    """Time a whole comparison of Retrain and `fugas-undo` with 32 shadows, on Ray."""
    settings = SETTINGS | {"data.path": data, "audit.shadows": 32}
    flags = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    with private_folder() as work:
        command = ["compare", "--methods", "retrain,fugas-undo", "--out", str(work / "run"), *flags]
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "fugas_app", *command], check=True, capture_output=True
        )
        yield f"32 shadows of an MLP: {time.perf_counter() - started:.0f} s (target 600)"
