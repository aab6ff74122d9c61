"""Benchmarks that run whole simulations."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks.sides import Watch, ends_of, run_stock, spread, train, train_pfl, train_stock
from fugas_app.launch.processes import private_folder
from fugas_app.launch.submit import start_private_superlink
from fugas_app.store.phase import Row

WORKERS = min(os.cpu_count() or 1, 10)
TURNS, ROUNDS = 3, 2
RACE_IMAGES, RACE_ROUNDS = 5000, 100
SPECTRAL_ROUNDS = (8, 10, 12, 15, 18, 22, 27, 33, 40)
CNN4 = {"model": "cnn4", "train.rounds": ROUNDS}


def simulate(data: Path, settings: dict[str, object], watch: Watch | None = None) -> list[Row]:
    """Run `fugas train` as a Ray simulation on `data`, and return the rows of its rounds."""
    return train({"data.path": data, "workers": WORKERS} | settings, watch=watch)


@contextmanager
def stock_simulation(device: str = "cpu") -> Iterator[tuple[list[str], dict[str, str]]]:
    """Start a SuperLink for the stock app, and yield the flags and environment of `flwr run`."""
    with private_folder() as work:
        link, env, port = start_private_superlink(work, tuned=False)
        with link:
            link.await_port(port)
            nodes = f"num-supernodes=10 client-resources-num-cpus=1 init-args-num-cpus={WORKERS}"
            if device == "cuda":
                share = 1000 // WORKERS / 1000
                nodes += f" client-resources-num-gpus={share} init-args-num-gpus=1"
            yield ["--federation-config", nodes], env


def simulate_stock(data: Path, rounds: int = ROUNDS, device: str = "cpu") -> list[float]:
    """Run the stock app as a Ray simulation, and return the time at which each round ended."""
    config = {"data": str(data), "clients": 10, "rounds": rounds, "device": device}
    with stock_simulation(device) as (flags, env):
        return train_stock(config, *flags, env=env)


def accuracy(data: Path) -> Iterator[str]:
    """Time how soon stock Flower's strategies, and the spectral step, reach one accuracy.

    Clients train alike on both sides. Each time is the rounds times their median length.
    """
    with private_folder() as work, np.load(data) as whole:
        arrays: dict[str, Any] = {n: whole[n][:RACE_IMAGES] for n in whole if n[:2] in ("x_", "y_")}
        np.savez(part := work / "part.npz", **arrays)
        config = {"data": str(part), "model": "cnn-small", "rounds": RACE_ROUNDS, "race": True}
        with stock_simulation() as (flags, env):
            log = run_stock(config, *flags, env=env)
        if not (line := re.search(r"race: (\{.*\})", log)):
            sys.exit(f"the stock app failed:\n{log}")
        aim, reached = json.loads(line[1]).values()
        for name, (rounds, seconds) in reached.items():
            yield f"stock {name} reaches {aim:.3f} in {rounds} rounds, {seconds:.1f} s"
        # The step tapers, so the number of rounds is set in advance. Only the last try is timed.
        for rounds in SPECTRAL_ROUNDS:
            settings = {"model": "cnn-small", "train.server": "spectral", "train.rounds": rounds}
            found = train({"data.path": part} | settings, "--in-process")[-1]["accuracy"]
            yield f"spectral ends at {found:.3f} after {rounds} rounds"
            if found >= aim:
                break
        else:
            yield f"spectral does not reach {aim:.3f} (target: 8x sooner than FedAvg)"
            return
        rows = simulate(part, settings)
    seconds = rounds * median(np.diff(ends_of(rows)))
    rivals = [time for name, (_, time) in reached.items() if name != "FedAvg"]
    yield (
        f"spectral reaches {rows[-1]['accuracy']:.3f} in {rounds} rounds, {seconds:.1f} s: "
        f"{reached['FedAvg'][1] / seconds:.1f}x less than FedAvg (target 8x)"
        + (f", and {min(rivals) / seconds:.1f}x less than the best rival" if rivals else "")
    )


def speed(data: Path) -> Iterator[str]:
    """Time a simulated round in stock Flower, FUGAS and pfl.

    The sides take turns, since a machine's speed drifts. A first round only warms up.
    """
    sides = {
        "stock Flower": partial(simulate_stock, data),
        "FUGAS": lambda: ends_of(simulate(data, CNN4 | {"record.sums": True})),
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
