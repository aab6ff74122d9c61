"""A round on real processes, with TLS and node authentication, against the stock app."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.sides import ends_of, spread, train, train_stock
from fugas_app.launch.processes import environment, private_folder
from fugas_app.launch.sandbox import NAME, Sandbox

SITES, IMAGES, MODEL = 3, 500, "cnn-small"
PAIRS, ROUNDS = 2, 3


def cpu_seconds() -> float:
    """Add up the CPU seconds of all processes that this one has started, ended or not."""
    total = sum(os.times()[2:4])
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


@contextmanager
def metered() -> Iterator[list[tuple[float, float]]]:
    """Yield a list that gains the time and `cpu_seconds` five times a second."""
    readings, over = list[tuple[float, float]](), threading.Event()

    def read() -> None:
        while not over.wait(0.2):
            readings.append((time.time(), cpu_seconds()))

    threading.Thread(target=read).start()
    try:
        yield readings
    finally:
        over.set()


def write_sites(data: Path, folder: Path) -> dict[str, Path]:
    """Deal the first images of `data` out to the sites, and return each site's file."""
    with np.load(data) as archive:
        arrays = {
            n: archive[n][: SITES * IMAGES] for n in ("x_train", "y_train", "x_test", "y_test")
        }
    sites = {str(index): folder / f"site-{index}.npz" for index in range(SITES)}
    for index, file in enumerate(sites.values()):
        np.savez(file, **{name: array[index::SITES] for name, array in arrays.items()})
    return sites


def deployed_rounds(sites: dict[str, Path], stock: bool) -> np.ndarray:
    """Train on real processes, and return the wall and CPU seconds of each round but the first."""
    with private_folder() as folder, Sandbox(folder) as sandbox, metered() as readings:
        sandbox.start_superlink()
        sandbox.start_nodes(sites, stock)
        env = environment(FLWR_HOME=str(sandbox.home))
        if stock:
            ends = train_stock({"model": MODEL, "clients": SITES, "rounds": ROUNDS}, env=env)
        else:
            settings = {"model": MODEL, "clients": SITES, "train.rounds": ROUNDS}
            ends = ends_of(train(settings, "--superlink", NAME, env=env))
    return np.diff([ends, np.interp(ends, *np.transpose(readings))])


def idle(data: Path, seconds: float = 60) -> Iterator[str]:
    """Measure what one node costs while it waits for work, in CPU time and in memory."""
    with private_folder() as folder, Sandbox(folder / "sandbox") as sandbox:
        sandbox.start_superlink()
        (node,) = sandbox.start_nodes({"0": write_sites(data, folder)["0"]}).values()
        time.sleep(30)  # It imports torch, and polls more often at first.
        top = psutil.Process(node.process.pid)
        processes = [top, *top.children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(seconds)
        used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
        infos = [process.memory_full_info() for process in processes]
    # A page that several processes share counts in proportion.
    megabytes = sum(getattr(info, "pss", info.uss) for info in infos) / 1e6
    yield f"an idle node: {used * 60 / seconds:.1f} CPU s a minute, and {megabytes:.0f} MB"


def deployed(data: Path) -> Iterator[str]:
    """Compare a round on warm nodes with the stock app's round on Flower's own nodes."""
    with private_folder() as folder:
        sites = write_sites(data, folder)
        runs = [deployed_rounds(sites, stock) for _ in range(PAIRS) for stock in (True, False)]
    (stock_wall, stock_cpu), (wall, cpu) = (np.hstack(runs[side::2]).tolist() for side in (0, 1))
    for name, ours, stock in (("wall", wall, stock_wall), ("CPU", cpu, stock_cpu)):
        yield f"deployed round, {name}: {spread(ours, ' s')}, stock Flower {spread(stock, ' s')}"
    yield f"deployed speedup over stock Flower: {median(stock_wall) / median(wall):.2f}"
    saved = (median(stock_cpu) - median(cpu)) / SITES
    yield f"CPU saved per message: {saved:.1f} s"
    yield f"deployed saving over stock Flower: {median(stock_cpu) / median(cpu):.2f}"
