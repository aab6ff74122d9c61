"""Any history of joins and requests ends with the bits of a fresh federation on what is left."""

import random
from collections import Counter

import pytest

from fugas_app.audit.verification import verify
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.site_sums import SiteSums
from tests.exact_sites import ExactSites, fresh_export, messy_rows, verdict

STEPS = 6
SEEDS = range(4)


def plan(seed):
    """Every kind of step comes once, and two more are drawn."""
    rng, kinds = random.Random(seed), ["join", "client", "samples", "class"]
    return rng.sample(kinds + rng.choices(["join", "client", "samples"], k=STEPS - 4), STEPS)


class History:
    def __init__(self, folder, seed):
        self.rng, self.has_ids = random.Random(seed), seed % 2 == 0
        self.dates = seed == 1
        self.sites, self.files, self.left = ExactSites(folder), {}, {}
        self.gone_classes, self.joined = set(), 0
        for _ in range(4):
            self.add_site()
        self.sites.train()

    def add_site(self):
        """It may have a class that no other site has, and one that has been forgotten."""
        self.joined += 1
        client = f"site-{self.rng.randrange(100)}-{self.joined}"
        labels = "abc" + self.rng.choice(["", "d", "efghijklmn"[self.joined]])
        rows = messy_rows(
            self.rng.randrange(10**6), self.rng.randint(24, 48), labels, self.has_ids, self.dates
        )
        self.files[client] = rows
        self.left[client] = [row for row in rows if row["label"] not in self.gone_classes]
        self.sites.write(client, rows)

    def join(self):
        self.sites.away = set(self.rng.sample(sorted(self.left), 1))
        self.add_site()
        self.sites.train()

    def client(self):
        del self.left[leaver := self.rng.choice(sorted(self.left))]
        self.sites.away = set(self.files)
        return self.sites.forget(clients=[leaver])

    def samples(self):
        """All rows with a rare value go, and a few others."""
        client = self.rng.choice(sorted(self.left))
        rows, self.sites.away = self.left[client], set(self.files) - {client}
        odd = [r for r in rows if r["note"] or r.get("seen") or r["smokes"] == "sometimes"]
        going = odd + self.rng.sample(rows, 3)
        self.left[client] = [row for row in rows if row not in going]
        lines = ["line", *(self.files[client].index(row) + 2 for row in going)]
        return self.sites.forget({client: [r["id"] for r in going] if self.has_ids else lines})

    def class_(self):
        name = self.rng.choice(sorted({r["label"] for rows in self.left.values() for r in rows}))
        self.gone_classes.add(name)
        before = {client: len(rows) for client, rows in self.left.items()}
        self.left = {c: [r for r in rows if r["label"] != name] for c, rows in self.left.items()}
        self.sites.away = {c for c, rows in self.left.items() if len(rows) == before[c]}
        return self.sites.forget(classes=[name])


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_history_ends_with_the_bits_of_a_fresh_federation(seed, tmp_path):
    history, exports = History(tmp_path / "history", seed), Counter()
    for step in plan(seed):
        if receipt := getattr(history, step.replace("class", "class_"))():
            assert verdict(receipt)[0] == "exact", verdict(receipt)
        exports[history.sites.digest()] += 1
    out = history.sites.out
    left = {client: history.rng.sample(rows, len(rows)) for client, rows in history.left.items()}
    assert history.sites.digest() == fresh_export(tmp_path / "fresh", left)
    # In the export, the other sites would hide a column's kind that only forgotten rows explain.
    ours, fresh = (SiteSums.of(o, load_manifest(o)).facts() for o in (out, tmp_path / "fresh/run"))
    assert ours == fresh
    assert len(exports) >= STEPS - 1, "the steps must change the head, or this shows nothing"
    assert len(list((out / "site-sums").iterdir())) == len(left)
    assert len(list(out.rglob("model.safetensors"))) == 1
    found = verify(out, load_manifest(out))
    assert not found.problems
    assert "has the same bits" in found.notes[-1]
