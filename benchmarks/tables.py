"""Reading a CSV file of 200 MB, against pandas."""

import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from clients.data.readers.sources import open_site
from clients.data.readers.table import read_table
from clients.protocol.data_settings import DataSettings

TURNS = 3


def write_numbers(file: Path, rows: int = 1_340_000) -> None:
    """Write a CSV file of twenty numeric columns and a label."""
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.normal(size=rows).round(4) for n in range(20)}
    csv.write_csv(pa.table(columns | {"label": rng.integers(0, 3, rows)}), file)


def write_mixed(file: Path, rows: int = 1_900_000) -> None:
    """Write a CSV file with numbers, gaps, ids, categories and dates."""
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.normal(size=rows).round(4) for n in range(10)}
    columns |= {
        "x0": pa.array(columns["x0"], mask=rng.random(rows) < 0.1),
        "id": np.arange(rows),
        "ward": rng.choice(["north", "south", "east"], rows),
        "ok": rng.choice(["yes", "no"], rows),
        "day": np.datetime64("2020-01-01") + rng.integers(0, 999, rows),
        "label": rng.integers(0, 3, rows),
    }
    csv.write_csv(pa.table(columns), file, csv.WriteOptions(quoting_style="none"))


def read(file: Path) -> None:
    """Read the table as a site does, without splitting it."""
    read_table(file, DataSettings())


def hold_out(file: Path) -> None:
    """Read the table and split off its held-out rows, as a site does when it opens."""
    open_site(str(file), "site", DataSettings())


def _cost(work: Callable[[Path], object], file: Path) -> tuple[float, float]:
    started = time.process_time()
    work(file)
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def tables(_: Path) -> Iterator[str]:
    """Measure the CPU seconds and peak memory of reading each table, in a new process."""
    # A spawned process would inherit this one's peak.
    fresh = ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "table.csv")
        for kind, write in (("numbers", write_numbers), ("mixed columns", write_mixed)):
            fresh.submit(write, file).result()
            turns = [
                [fresh.submit(_cost, work, file).result() for work in (pd.read_csv, read, hold_out)]
                for _ in range(TURNS)
            ]
            pandas, reading, opening = np.median(turns, axis=0)
            yield (
                f"a table of {kind}: pandas takes {pandas[0]:.1f} s and {pandas[1]:.2f} GB. Read "
                f"in {reading[0] / pandas[0]:.1f}x its time, {opening[0] / pandas[0]:.1f}x with "
                f"the hold-out, and in {opening[1] / pandas[1]:.1f}x its memory"
            )
