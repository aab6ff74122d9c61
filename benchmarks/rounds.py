"""Benchmarks that run whole simulations."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from fugas_app.launch.processes import private_folder
from fugas_app.launch.submit import start_private_superlink
from fugas_app.store.phase import PhaseFolder, Row

WORKERS = min(os.cpu_count() or 1, 10)
ROUNDS = 3
Watch = Callable[[list[psutil.Process], int], None]


def train(data: Path, settings: dict[str, object], watch: Watch | None = None) -> list[Row]:
    """Run `fugas train`. `watch` sees its processes and finished rounds every two seconds."""
    values = {"data.path": data, "train.measure-every": 0, "device": "cpu", "workers": WORKERS}
    sets = [f"--set={key}={value}" for key, value in (values | settings).items()]
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        folder = PhaseFolder(Path(out) / "training-1")
        command = [sys.executable, "-m", "fugas_app", "train", "--out", out, *sets]
        with psutil.Popen(command, stdout=log, stderr=log) as process:
            while process.poll() is None:
                time.sleep(2)
                if watch:
                    with suppress(psutil.Error):
                        watch([process, *process.children(recursive=True)], len(folder.rows()))
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
        return folder.rows()


def steady(ends: list[float]) -> float:
    """Seconds from one round's end to the next. The first round warms up, and is left out."""
    return float(np.diff(ends).mean())


def outside_clients(rows: list[Row]) -> float:
    busy = sum(row["client_seconds"] for row in rows[1:]) / WORKERS
    return 1 - busy / (rows[-1]["ended"] - rows[0]["ended"])


def stock_round(data: Path) -> float:
    with private_folder() as work:
        link, env, port = start_private_superlink(work, tuned=False)
        with link:
            link.await_port(port)
            resources = (
                f"num-supernodes=10 client-resources-num-cpus=1 init-args-num-cpus={WORKERS}"
            )
            command = ["flwr", "run", str(Path(__file__).with_name("stock_app")), "--stream"]
            command += ["--federation-config", resources]
            command += ["--run-config", f"data={json.dumps(str(data))} rounds={ROUNDS}"]
            log = subprocess.run(
                command, env=env, capture_output=True, text=True, check=True
            ).stdout
    ends = [float(end) for end in re.findall(r"round [1-9]\d* ended at ([\d.]+)", log)]
    if len(ends) != ROUNDS or log.count("10 results and 0 failures") != ROUNDS:
        sys.exit(f"the stock app failed:\n{log}")
    return steady(ends)


def speed(data: Path) -> Iterator[str]:
    copies = []

    def count_copies(processes: list[psutil.Process], rounds: int) -> None:
        if rounds == 1 and not copies:
            maps = [m for p in processes for m in p.memory_maps() if m.path.endswith("x_train.npy")]
            copies.append((sum(m.pss for m in maps) / os.path.getsize(maps[0].path), len(maps)))

    settings = {"model": "cnn4", "train.rounds": ROUNDS}
    skewed = train(
        data, settings | {"data.split": "dirichlet"}, count_copies if psutil.LINUX else None
    )
    stock, even = stock_round(data), train(data, settings)
    ours = steady([row["ended"] for row in even])
    yield f"steady round: {ours:.1f} s, against {stock:.1f} s for stock Flower (target 1.9x)"
    shares = f"{outside_clients(even):.1%} IID, {outside_clients(skewed):.1%} non-IID"
    yield f"time outside clients' compute: {shares} (target 10%)"
    for share, count in copies:
        yield f"copies of the data in memory: {share:.2f}, mapped by {count} processes (target 1)"
    yield f"speedup over stock Flower: {stock / ours:.2f}"


def scale(data: Path) -> Iterator[str]:
    settings = {"model": "cnn-small", "train.rounds": 8, "train.clients-per-round": 100}
    few, many = (
        steady(
            [r["ended"] for r in train(data, settings | {"clients": n, "data.train-size": 50 * n})]
        )
        for n in (100, 1000)
    )
    yield (
        f"100 of 1,000 clients per round: {many:.2f} s, {many / few:.2f}x the {few:.2f} s "
        "of 100 clients (target 1.3x)"
    )


def memory(data: Path) -> Iterator[str]:
    samples = []

    def weigh(processes: list[psutil.Process], rounds: int) -> None:
        infos = [process.memory_full_info() for process in processes]
        samples.append((rounds, sum(getattr(info, "pss", info.uss) for info in infos)))

    train(data, {"model": "cnn4", "train.rounds": 200, "data.train-size": 320}, weigh)
    early, late = (median(size for n, size in samples if low <= n < low + 20) for low in (10, 180))
    yield (
        f"memory of all processes: {early / 1e6:,.0f} MB at rounds 10-30, {late / 1e6:,.0f} MB at "
        f"180-200, {late / early - 1:+.1%} (target 5%)"
    )
