"""Sites whose every sample carries a serial number, and a watch on the batches that train."""

import csv
from contextlib import contextmanager
from unittest import mock

import numpy as np
from PIL import Image

from clients.local.batches import Shard
from clients.local.learner import Learner
from tests.grids import DeployedGrid
from tests.support import forget, forget_cached_data, run

LEAN = {"train.rounds": 1, "train.rate": 0.01, "train.measure-every": 0, "federation.wait": 0.001}
LEAN |= {"unlearn.rounds": 1, "unlearn.measure-every": 0, "recover.rounds": 0, "audit.samples": 0}
LEAN |= {"audit.relapse-rounds": 0, "audit.max-accuracy-drop": 1, "model": "mlp"}
LEAN |= {"record.sums": True}
SMALL = {"count": 15, "settings": {"model": "tests.own_code:linear", "train.rate": 1e-5}}
"""For `Sites.of_tables`: the cheapest federation."""


def rows_from(first, count, ids=True):
    """The column "a" holds the serial number."""
    rng = np.random.default_rng(first)
    return [
        ({"id": f"{serial:05}"} if ids else {})
        | {"a": str(serial), "label": "xyz"[serial % 3]}
        | {name: f"{rng.normal(3 * (serial % 3 == k)):.4f}" for k, name in enumerate("bcd")}
        for serial in range(first, first + count)
    ]


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def read_rows(file):
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


def write_pictures(folder, serials):
    """The upper left quarter's grey level is five times the serial number."""
    for serial in serials:
        blocks = np.random.default_rng(serial).integers(0, 256, (2, 2), np.uint8)
        blocks[0, 0] = 5 * serial
        (folder / "xy"[serial % 2]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(blocks.repeat(16, 0).repeat(16, 1))
        image.save(folder / "xy"[serial % 2] / f"{serial}.png")


def serials_in(inputs):
    if inputs.ndim == 4:
        return ((inputs[:, 0, 4, 4] * 0.25 + 0.5) * 51).round().int().tolist()
    return inputs[:, 0].round().int().tolist()


@contextmanager
def watching(on_batch):
    """Calls on_batch(serials, labels, task) for each batch of any local training."""
    fit, batches, tasks = Learner.fit, Shard.batches, []

    def watched_fit(self, arrays, order, *rest):
        tasks[:] = [order.task]
        return fit(self, arrays, order, *rest)

    def watched_batches(self, *arguments, **keywords):
        for batch in batches(self, *arguments, **keywords):
            on_batch(serials_in(batch.inputs), batch.labels.tolist(), tasks[0])
            yield batch

    with (
        mock.patch.object(Learner, "fit", watched_fit),
        mock.patch.object(Shard, "batches", watched_batches),
    ):
        yield


class Sites:
    """Real nodes in all but their processes: each message opens the files anew."""

    def __init__(self, folder, sources, settings=None):
        self.folder, self.out, self.sources = folder, folder / "run", dict(sources)
        self.away, self.rounds, self.settings = set(), 0, LEAN | (settings or {})
        self.trained, self.on_message = set(), lambda config, message: None

    @classmethod
    def of_tables(cls, folder, ids=True, count=60, **how):
        sources = {name: folder / name / "data.csv" for name in ("north", "south", "west")}
        for place, file in enumerate(sources.values()):
            write_rows(file, rows_from(100 * place, count, ids))
        return cls(folder, sources, **how)

    def grid(self):
        def meddle(config, message, reply):
            forget_cached_data()
            self.on_message(config, message)
            return reply

        online = {c: file for c, file in self.sources.items() if c not in self.away}
        nodes = [{"client-id": c, "data": str(file)} for c, file in online.items()]
        return DeployedGrid(nodes, meddle=meddle)

    def _watch(self):
        self.trained = set()
        return watching(
            lambda serials, _, task: task.part == "forget" or self.trained.update(serials)
        )

    def train(self, more=1, **how):
        self.rounds += more
        with self._watch():
            values = self.settings | {"train.rounds": self.rounds}
            return run("train", self.out, values, self.grid(), **how)

    def forget(self, method="retrain", **what):
        with self._watch():
            return forget(self.out, method=method, grid=self.grid(), **what)

    def write_list(self, client, names, file="list.txt"):
        source = self.sources[client]
        folder = source if source.is_dir() else source.parent
        (folder / file).write_text("\n".join(map(str, names)))
        return {client: file}

    def edit(self, client, change):
        write_rows(self.sources[client], change(read_rows(self.sources[client])))
