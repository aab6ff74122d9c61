"""Random years of a federation, lived twice: the second time, some people have other data.

Once their certificates say that they are removed, both lives must export the same model.
`FUGAS_YEARS=0:200` plays that range of seeds.
"""

import os
import random
from itertools import count

import pytest

from fugas_app.store.export import split_statement
from strategies.core.plan import Goal
from tests.failures import Failure
from tests.hospitals import EXACT, SETTINGS, Hospitals, visit

SEEDS = range(*map(int, os.environ.get("FUGAS_YEARS", "0:8").split(":")))
CHANGED = {"north": "0001", "west": "0002"}
"""The people whose data differs. Without shared ids, their namesakes elsewhere are others."""
EVENTS = ["ask"] * 4 + ["honour", "train", "train", "delete", "edit", "save_anew", "admit"]
EVENTS += ["come_back", "transfer", "join", "leave"]


class Years:
    """A person is a site and an id, or with shared ids an id alone."""

    def __init__(self, folder, capsys, seed, is_twin):
        self.rng, self.is_twin, self.serial = random.Random(seed), is_twin, count()
        self.shared, settings = bool(seed & 2), EXACT if seed & 1 else SETTINGS | {"model": "mlp"}
        self.rows = {site: self._admitted(range(1, 11)) for site in ("north", "south", "west")}
        settings = settings | {"data.shared-ids": self.shared}
        self.sites = Hospitals(folder, capsys, settings, bool(seed & 4), self.rows)
        self.changed = {self._person(site, id) for site, id in CHANGED.items()}
        self.respelt, self.left, self.asked, self.compared = set(), set(), {}, []
        self.exports, self.certified = [], {}

    def _admitted(self, numbers):
        return [visit(f"{n:04}", next(self.serial)) for n in numbers for _ in range(2)]

    def _person(self, site, id):
        return ("" if self.shared else site, id)

    def _saved(self, site, row):
        if self.is_twin and self._person(site, row["patient"]) in self.changed:
            row = row | {"b": "", "c": f"{900 + float(row['c']):.3f}", "label": "rare"}
        return row | {"patient": row["patient"].lstrip("0")} if site in self.respelt else row

    def _give(self, command, *flags):
        """Any command may be killed, and is then given again. None may be refused."""
        for site, rows in self.rows.items():
            self.sites.write(site, [self._saved(site, row) for row in rows])
        if self.rng.random() < 0.3:
            rounds = self.sites.rounds
            with Failure("kill", self.rng.randrange(25)).armed():
                command(*flags)
            self.sites.rounds = rounds
        assert command(*flags) == 0, self.sites.said
        barred = {
            int(row["a"])
            for site, rows in self.rows.items()
            for row in rows
            if site in self.left or self._person(site, row["patient"]) in self.asked.values()
        }
        assert not barred & self.sites.trained
        self._look_at_an_export()

    def _look_at_an_export(self):
        certificates = self.sites.certificates()
        for reference in certificates.keys() & self.asked.keys():
            assert certificates[reference].outcome in ("retrained", "exact")
            self.certified.setdefault(reference, len(self.exports))
        self.exports.append(model := self.sites.export("--force"))
        for reference in self.certified:
            assert certificates[reference].certifies(model)
        if self.changed <= {self.asked[reference] for reference in self.certified}:
            self.compared.append(split_statement(model)[0])

    def _someone(self, sites=None):
        site = self.rng.choice(sorted(sites or self.rows.keys() - self.left))
        return site, self.rng.choice(self.rows[site])["patient"]

    def ask(self, who=None):
        waiting = [
            pair for pair in CHANGED.items() if self._person(*pair) not in self.asked.values()
        ]
        site, id = who or (waiting[0] if waiting and self.rng.random() < 0.7 else self._someone())
        self.asked[reference := f"R{len(self.asked)}"] = self._person(site, id)
        flags = ["--record-only"] if self.rng.random() < 0.6 else []
        id = self._saved(site, {"patient": id, "c": 0})["patient"]
        self._give(self.sites.forget, f"--person={site}={id}", f"--reference={reference}", *flags)

    def honour(self):
        if self.asked or self.left:
            self._give(self.sites.forget)
            assert self.certified.keys() == self.asked.keys()

    def train(self):
        self._give(self.sites.train)

    def delete(self):
        for site, rows in self.rows.items():
            gone = set(self.asked.values())
            self.rows[site] = [r for r in rows if self._person(site, r["patient"]) not in gone]

    def edit(self):
        site, id = self._someone()
        self.rows[site] = [r | {"b": "0.5"} if r["patient"] == id else r for r in self.rows[site]]

    def save_anew(self):
        self.rng.shuffle(self.rows[site := self._someone()[0]])
        self.respelt.add(site)

    def admit(self):
        self.rows[self._someone()[0]] += self._admitted([100 + next(self.serial)])

    def come_back(self):
        site, id = self.rng.choice([*self.asked.values(), self._someone()])
        self.rows[site or self._someone()[0]] += self._admitted([int(id)])

    def transfer(self):
        (site, id), other = self._someone(), self._someone()[0]
        if self.shared or self._person(site, id) not in self.changed:
            moving = [row for row in self.rows[site] if row["patient"] == id]
            self.rows[site] = [row for row in self.rows[site] if row not in moving]
            there = id if self.shared else f"{500 + next(self.serial):04}"
            self.rows[other] += [row | {"patient": there} for row in moving]

    def join(self):
        if "east" not in self.rows:
            self.rows["east"] = self._admitted(
                [*range(30, 36), *(int(id) for _, id in self.asked.values())]
            )
            self.train()

    def leave(self):
        if not self.left:
            self.left.add("west")
            self._give(self.sites.forget, "--client=west")

    def live(self):
        self.train()
        for event in self.rng.choices(EVENTS, k=12):
            getattr(self, event)()
        for pair in CHANGED.items():
            if self._person(*pair) not in self.asked.values():
                self.ask(pair)
        for event in ("honour", "come_back", "admit", "train"):
            getattr(self, event)()
        certificates = self.sites.certificates()
        for reference, first in self.certified.items():
            hashes = certificates[reference].document["model"]
            earlier = (
                m for m in self.exports[:first] if split_statement(m)[0] != hashes["export-sha256"]
            )
            assert not any(map(certificates[reference].certifies, earlier))
        return self


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_removed_persons_data_changes_no_later_export(tmp_path, capsys, monkeypatch, seed):
    # The old model sets the goal at which a retraining stops. This one is met at the first stage.
    monkeypatch.setattr("fugas_app.jobs.forgetting.goal_for", lambda *_: Goal(2, 0, 0))
    one, twin = (Years(tmp_path / str(n), capsys, seed, bool(n)).live() for n in range(2))
    assert split_statement(one.exports[0])[0] != split_statement(twin.exports[0])[0]
    assert len(one.compared) >= 2
    assert one.compared == twin.compared
