"""Benchmarks that run whole simulations."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.sides import Watch, ends_of, spread, train, train_pfl, train_stock
from fugas_app.launch.processes import private_folder
from fugas_app.launch.submit import start_private_superlink
from fugas_app.store.phase import Row

WORKERS = min(os.cpu_count() or 1, 10)
TURNS, ROUNDS = 3, 2
CNN4 = {"model": "cnn4", "train.rounds": ROUNDS}


def simulate(data: Path, settings: dict[str, object], watch: Watch | None = None) -> list[Row]:
    """Run `fugas train` as a Ray simulation on `data`, and return the rows of its rounds."""
    return train({"data.path": data, "workers": WORKERS} | settings, watch=watch)


def simulate_stock(data: Path, rounds: int = ROUNDS, device: str = "cpu") -> list[float]:
    """Run the stock app as a Ray simulation, and return the time at which each round ended."""
    with private_folder() as work:
        link, env, port = start_private_superlink(work, tuned=False)
        with link:
            link.await_port(port)
            nodes = f"num-supernodes=10 client-resources-num-cpus=1 init-args-num-cpus={WORKERS}"
            if device == "cuda":
                share = 1000 // WORKERS / 1000
                nodes += f" client-resources-num-gpus={share} init-args-num-gpus=1"
            config = {"data": str(data), "clients": 10, "rounds": rounds, "device": device}
            return train_stock(config, "--federation-config", nodes, env=env)


def speed(data: Path) -> Iterator[str]:
    """Time a simulated round in stock Flower, FUGAS and pfl.

    The sides take turns, since a machine's speed drifts. A first round only warms up.
    """
    sides = {
        "stock Flower": partial(simulate_stock, data),
        "FUGAS": lambda: ends_of(simulate(data, CNN4)),
        "pfl": partial(train_pfl, data, ROUNDS, WORKERS),
    }
    turns = [{name: np.diff(side()).mean() for name, side in sides.items()} for _ in range(TURNS)]
    for name in sides:
        yield f"simulated cnn4 round in {name}: {spread([turn[name] for turn in turns], ' s')}"
    for name in ("stock Flower", "pfl"):
        yield f"speedup over {name}: {spread([turn[name] / turn['FUGAS'] for turn in turns])}"


def skew(data: Path) -> Iterator[str]:
    """Measure the workers' idle time with clients of unequal size, and the copies of the data."""
    copies = []

    def count_copies(processes: list[psutil.Process], rounds: int) -> None:
        if rounds == 1 and not copies and psutil.LINUX:
            maps = [m for p in processes for m in p.memory_maps() if m.path.endswith("x_train.npy")]
            copies.append((sum(m.pss for m in maps) / os.path.getsize(maps[0].path), len(maps)))

    first, *rows = simulate(data, CNN4 | {"data.split": "dirichlet"}, count_copies)
    busy = sum(row["client_seconds"] for row in rows) / WORKERS
    outside = 1 - busy / (rows[-1]["ended"] - first["ended"])
    yield f"time outside clients' compute, non-IID: {outside:.1%} (target 10%)"
    for share, count in copies:
        yield f"copies of the data in memory: {share:.2f}, mapped by {count} processes (target 1)"


def scale(data: Path) -> Iterator[str]:
    """Compare a round that samples 100 of 1,000 clients with a round of 100 clients in all."""
    settings = {"model": "cnn-small", "train.rounds": 8, "train.clients-per-round": 100}
    runs = (
        simulate(data, settings | {"clients": n, "data.train-size": 50 * n}) for n in (100, 1000)
    )
    few, many = (np.diff(ends_of(rows)).mean() for rows in runs)
    yield (
        f"100 of 1,000 clients per round: {many:.2f} s, {many / few:.2f}x the {few:.2f} s "
        "of 100 clients (target 1.3x)"
    )


def memory(data: Path) -> Iterator[str]:
    """Measure whether the memory of all processes grows over 200 rounds."""
    samples = []

    def weigh(processes: list[psutil.Process], rounds: int) -> None:
        infos = [process.memory_full_info() for process in processes]
        samples.append((rounds, sum(getattr(info, "pss", info.uss) for info in infos)))

    simulate(data, {"model": "cnn4", "train.rounds": 200, "data.train-size": 320}, weigh)
    early, late = (median(size for n, size in samples if low <= n < low + 20) for low in (10, 180))
    yield (
        f"memory of all processes: {early / 1e6:,.0f} MB at rounds 10-30, {late / 1e6:,.0f} MB at "
        f"180-200, {late / early - 1:+.1%} (target 5%)"
    )
