"""Run the same training as `fugas train`, as the stock app or in pfl, and time its rounds."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from fugas_app.launch.processes import environment, free_port
from fugas_app.store.phase import PhaseFolder, Row

PFL_PYTHON = Path(__file__).parents[1] / ".venv-pfl/bin/python"
Watch = Callable[[list[psutil.Process], int], None]


def write_stand_in(file: Path, images: int = 50_000) -> None:
    """Write random images of CIFAR-10's size: this many to train on, and a fifth to test."""
    rng = np.random.default_rng(0)
    arrays = {}
    for part, count in (("train", images), ("test", images // 5)):
        arrays[f"x_{part}"] = rng.integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)
        arrays[f"y_{part}"] = np.arange(count) % 10
    np.savez(file, **arrays)


def train(
    settings: Mapping[str, object],
    *flags: str,
    env: Mapping[str, str] | None = None,
    watch: Watch | None = None,
    out: Path | None = None,
) -> list[Row]:
    """Run `fugas train` in a new process, and return the rows of its rounds.

    Every second, `watch` is called with the command's processes and the number of finished rounds.
    Without `out`, the run's folder is temporary.
    """
    values = {"train.measure-every": 0, "device": "cpu", **settings}
    sets = [f"--set={key}={value}" for key, value in values.items()]
    with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryFile("w+") as log:
        out = out or Path(temporary)
        folder = PhaseFolder(out / "training-1")
        command = [sys.executable, "-m", "fugas_app", "train", "--out", str(out), *flags, *sets]
        with psutil.Popen(command, stdout=log, stderr=log, env=env) as process:
            while watch and process.poll() is None:
                time.sleep(1)
                with suppress(psutil.Error):
                    watch([process, *process.children(recursive=True)], len(folder.rows()))
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
        return folder.rows()


def ends_of(rows: Sequence[Row]) -> list[float]:
    """List the times at which these rounds ended."""
    return [row["ended"] for row in rows]


def run_stock(config: Mapping[str, object], *flags: str, env: Mapping[str, str]) -> str:
    """Run the stock app with `config` as its run config, and return its log."""
    command = ["flwr", "run", str(Path(__file__).with_name("stock_app")), "--stream", *flags]
    command += ["--run-config", " ".join(f"{key}={json.dumps(v)}" for key, v in config.items())]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def train_stock(config: Mapping[str, object], *flags: str, env: Mapping[str, str]) -> list[float]:
    """Train with the stock app. Returns when each round ended."""
    log = run_stock(config, *flags, env=env)
    if log.count(f"{config['clients']} results and 0 failures") != config["rounds"]:
        sys.exit(f"the stock app failed:\n{log}")
    return _ends_in(log)


def train_pfl(data: Path, rounds: int, workers: int) -> list[float]:
    """Train in pfl, with one process per worker. Returns when each round ended."""
    command = [PFL_PYTHON, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [Path(__file__).with_name("pfl_app.py"), data, str(rounds)]
    env = environment(PFL_PYTORCH_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"pfl failed:\n{done.stderr}")
    return _ends_in(done.stdout)


def _ends_in(log: str) -> list[float]:
    return [float(end) for end in re.findall(r"round [1-9]\d* ended at ([\d.]+)", log)]


def spread(values: Sequence[float], unit: str = "") -> str:
    """Format the median of some measurements, with their range."""
    return f"{median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"
