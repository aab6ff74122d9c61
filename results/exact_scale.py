"""An exact head at its usual size and at ten times that, on random vectors. It takes no argument.

Each job runs in a process of its own, for its peak memory.
"""

import resource
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import fugas_app
from clients.data.samples import Samples
from clients.data.site import Site
from clients.exact.features import SiteFeatures
from clients.exact.retained import Retained
from clients.exact.summing import site_sums
from clients.protocol.exact import ExactOrder
from fugas_app.report.results import write_csv
from fugas_app.settings.keys import Settings

SHAPE, CLASSES = (16, 24, 1), 10
"""As many values as MiniLM gives. They get the usual 2,048 random features."""
Row = dict[str, Any]


def vectors(count: int, seed: int) -> dict[str, Any]:
    """Draw samples, with labels that have nothing to do with them."""
    x = np.random.default_rng(seed).standard_normal((count, *SHAPE), np.float32)
    return {"x_train": x, "y_train": np.arange(count) % CLASSES}


def summing(count: int) -> Row:
    """Measure what a site needs for its sums, beyond its samples themselves."""
    samples = Samples.of(*vectors(count, 0).values())
    site, order = Site(samples, samples[:0]), ExactOrder(model="auto")
    features = SiteFeatures(site, Settings().setup(0, 1), order, Path())
    tracemalloc.start()
    started = time.process_time()
    site_sums(Retained(samples, samples[:0], (), ()), features)
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    return {"run": "summing", "samples": count, "cpu_seconds": seconds, "megabytes": peak / 1e6}


def training(folder: Path, sites: int, features: int) -> Row:
    """Make a federation, and measure its sums on disk."""
    (folder / "sites").mkdir()
    for site in range(sites):
        np.savez(folder / "sites" / f"{site}.npz", **vectors(50, site))
    settings = {"train.mode": "exact", "exact.features": features - int(np.prod(SHAPE))}
    fugas_app.train(None, settings | {"data.path": folder / "sites"}, folder / "run")
    stored = sum(file.stat().st_size for file in (folder / "run/site-sums").iterdir())
    return {
        "run": "request",
        "sites": sites,
        "features": features,
        "stored_megabytes": stored / 1e6,
    }


def request(folder: Path) -> Row:
    """Measure a client's request, in a process that has done nothing else."""
    started = time.process_time()
    receipt = fugas_app.forget(folder / "run", clients="0") or {}
    return {
        "cpu_seconds": time.process_time() - started,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        "verdict": receipt["audit"][-1]["verdict"],
    }


def apart(job: Callable[..., Row], *arguments: Any) -> Row:
    """Run a job in a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def main() -> None:
    """Write exact-scale.csv."""
    rows = [summing(count) for count in (5_000, 50_000)]
    for sites, features in ((10, 2432), (100, 2432)):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(
                apart(training, Path(folder), sites, features) | apart(request, Path(folder))
            )
    columns = list(dict.fromkeys(key for row in rows for key in row))
    write_csv(Path(__file__).with_name("exact-scale.csv"), columns, rows)


if __name__ == "__main__":
    main()
