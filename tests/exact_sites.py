"""Federations with an exact head, on tables with missing cells and rare categories."""

import re

import numpy as np

from fugas_app.cli.export import export
from fugas_app.store.export import split_statement
from fugas_app.store.manifest_file import load_manifest
from tests.grids import DeployedGrid
from tests.sites import write_rows
from tests.support import ROOT, forget, receipt, run

EXACT = {"train.mode": "exact", "exact.features": 16, "federation.wait": 0.001}


def messy_rows(seed, count=40, labels="abc", ids=True, dates=False):
    """Each site has its own scale, its own gaps, and categories that few rows have."""
    rng = np.random.default_rng(seed)
    scale, gaps = 10.0 ** rng.integers(-1, 3), rng.choice([0, 0.03, 0.3])
    rows = []
    for number in range(count):
        label = labels[number % len(labels)]
        rare = rng.random(4) < 0.04
        row = {
            "age": f"{50 + 9 * ord(label) % 40 + rng.normal(0, 5):.4f}",
            "dose": "" if rng.random() < gaps else f"{scale * rng.lognormal():.3f}",
            "ward": "".join(rng.choice(list("klmopq"), 4))
            if rare[0]
            else rng.choice(["east", "west", "?"]),
            "smokes": "sometimes" if rare[1] else rng.choice(["yes", "no"]),
            "note": "urgent" if rare[2] else "",
        }
        if dates:
            row["seen"] = f"2024-0{rng.integers(1, 10)}-1{rng.integers(10)}" if rare[3] else ""
        rows.append(({"id": f"p{seed}-{number}"} if ids else {}) | row | {"label": label})
    return rows


class ExactSites:
    """Nodes with their own files, which each command opens anew."""

    def __init__(self, folder, sites=None, settings=None):
        self.folder, self.out, self.settings = folder, folder / "run", EXACT | (settings or {})
        self.sources, self.away, self.meddle = {}, set(), lambda config, message, reply: reply
        for client, rows in (sites or {}).items():
            self.write(client, rows)

    def write(self, client, rows):
        self.sources[client] = self.folder / client / "data.csv"
        write_rows(self.sources[client], rows)

    def grid(self):
        online = {c: file for c, file in self.sources.items() if c not in self.away}
        nodes = [{"client-id": c, "data": str(file)} for c, file in online.items()]
        self.last_grid = DeployedGrid(nodes, meddle=self.meddle)
        return self.last_grid

    def train(self, **how):
        values = self.settings | {"clients": len(self.sources) - len(self.away)}
        return run("train", self.out, values, self.grid(), **how)

    def forget(self, samples=None, changes=None, **what):
        """Returns the last receipt."""
        lists = {}
        for client, names in (samples or {}).items():
            lists[client] = f"list-{len(load_manifest(self.out).ledger)}.txt"
            (self.folder / client / lists[client]).write_text("\n".join(map(str, names)))
        what = {"method": None, "keep_old": False} | what
        self.said = forget(self.out, changes, lists=lists, grid=self.grid(), **what)
        return receipt(self.out, len(load_manifest(self.out).ledger))

    def export(self):
        (file := self.folder / "head.safetensors").unlink(missing_ok=True)
        export(self.out, file)
        return file

    def digest(self):
        """Of all the export's bytes but its statement of requests."""
        return split_statement(self.export())[0]


def fresh_export(folder, sites, settings=None):
    fresh = ExactSites(folder, sites, settings)
    fresh.train()
    return fresh.digest()


def verdict(receipt):
    return receipt["audit"][-1]["verdict"], receipt["audit"][-1]["reason"]


def codes(receipt):
    return {found["code"] for found in receipt["findings"]}


def manual_code(page, containing):
    """The one block of Python in a page of the manual that holds this text."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    (block,) = (block for block in blocks if containing in block)
    return block
