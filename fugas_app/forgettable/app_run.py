"""What a training and a request of a user's app share: the strategy, the grid and the folder."""

import time
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from clients.common.errors import InputError, quoted, quoted_list
from clients.protocol.own_app import SiteReply
from clients.protocol.problems import NO_CLASS
from fugas_app.audit.findings import finding, for_operator
from fugas_app.errors import RunError, absence_error
from fugas_app.events import Reporter
from fugas_app.forgettable.arrays import Arrays, SummedArrays, are_equal, read_named
from fugas_app.forgettable.packing import checksum, packed, unpacked, with_arrays
from fugas_app.forgettable.site_grid import SiteGrid
from fugas_app.forgettable.strategy_state import (
    changed_for_now,
    lowered_minimums,
    set_attributes,
    setting_of,
    unstorable,
    unused_state,
)
from fugas_app.store.files import sha256_of
from fugas_app.store.inbox import inbox_names, read_inbox
from fugas_app.store.integrity import checked, current_phase
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import ClientRecord, LedgerRequest
from fugas_app.store.phase import FIRST_STATE, INITIAL
from fugas_app.store.tensors import read_arrays, write_arrays
from strategies.core.updates import Vector

WITHOUT = "without=[its id]"
_TRAINED_WITH: WeakValueDictionary[tuple[int, str], Strategy] = WeakValueDictionary()
"""Holds a strategy under its `id` and a site, once it has seen that site's update."""


def write_packed(path: Path, value: Any) -> None:
    """Store a value that `packed` can take."""
    write_arrays(path, packed(value))


def read_packed(path: Path) -> Any:
    """Read what `write_packed` stored."""
    return unpacked(read_arrays(path)[0])


class AppRun:
    """One call of `Forgettable.start` or `forget`, on a folder that it has locked."""

    def __init__(
        self, strategy: Strategy, grid: Grid, out: Path, manifest: Manifest, reporter: Reporter
    ) -> None:
        self.strategy, self.out, self.manifest, self.reporter = strategy, out, manifest, reporter
        self._attempt: LedgerRequest | None = None
        self._wait = 0.0
        self.grid = SiteGrid(grid, self._hidden, reporter.warn)
        self.weight_key: str = setting_of(strategy, "weighted_by_key", "num-examples")
        if not (setting_of(strategy, "fraction_evaluate", 1) or self.barred()):
            self.grid.handshake_types.reverse()  # The app may well have no evaluate handler.
        self._saved = self._sites_and_state()

    def barred(self) -> Collection[str]:
        """The sites that are left out: above all those that asked, also from another process."""
        if inbox_names(self.out) != {request.name for request in self.manifest.inbox}:
            known = {request.name: request for request in self.manifest.inbox}
            self.manifest.inbox = [known.get(r.name, r) for r in read_inbox(self.out)]
        without = self._attempt.without if self._attempt else ()
        return {*self.manifest.requested().clients, *without}

    def _hidden(self) -> Collection[str]:
        """A request uses only sites that have trained. A new one could be a leaver, renamed."""
        connected = {found.site for found in self.grid.sites.values()} if self._attempt else set()
        return {*self.barred(), *(connected - self._trained_sites())}

    def _trained_sites(self) -> set[str]:
        return {site for site, record in self.manifest.clients.items() if record.classes}

    def has_trained(self, arrays: Arrays) -> bool:
        """Whether these arrays are a model that the run has made, even one that is purged."""
        with TemporaryDirectory() as folder:
            self.summed.write(file := Path(folder) / "arrays", arrays)
            digest = sha256_of(file)
        models = (h for name, h in self.manifest.hashes.items() if not name.endswith(INITIAL))
        return digest in models or are_equal(self.current(), arrays)

    def absent(self) -> set[str]:
        """The sites that have trained and are to stay, but are not connected."""
        return self._trained_sites() - {*self.barred(), *self.grid.connected().values()}

    def begin_attempt(self, request: LedgerRequest, wait: float) -> None:
        """Give the sites that stay `wait` seconds to connect. From now on, rounds are for it."""
        self._attempt, self._wait = request, wait
        self._await_sites(needs_all=request.clean)
        if new := set(self._hidden()) - set(self.barred()):
            self.reporter.warn(f"Site {quoted_list(new)} has never trained, and takes no part.")

    def _await_sites(self, needs_all: bool) -> None:
        deadline = time.monotonic() + self._wait
        while (absent := self.absent()) and time.monotonic() < deadline:
            time.sleep(0.3)
        if absent and needs_all:
            raise absence_error(dict.fromkeys(sorted(absent), "it is not connected"), WITHOUT)
        if not self.grid.get_node_ids():
            raise RunError(f"no remaining site connected within {self._wait:g} s.")

    def choosing_sites(self) -> AbstractContextManager[None]:
        """A `with` block in which the strategy chooses among the sites that there are to be.

        It would pass over a site that has dropped out, so a retraining waits for that one first.
        """
        away = set(self._hidden()) & self.manifest.clients.keys() | set(self.barred())
        if self._attempt and self._attempt.clean:
            self._await_sites(needs_all=True)
        elif self._attempt:
            away |= self.absent()
        lowered = lowered_minimums(self.strategy, len(away), len(self.manifest.clients) - len(away))
        return changed_for_now(self.strategy, lowered)

    def last_round(self) -> int:
        """The number by which the strategy knew the last round of the training."""
        last = self.manifest.trainings[-1]
        uncounted = 0 if last.goes_on else last.rounds_before
        return max(rounds_trained(self.out, self.manifest) - uncounted, 1)

    @cached_property
    def summed(self) -> SummedArrays:
        """Which of the model's arrays have sums."""
        return SummedArrays.of(self.initial())

    def initial(self) -> Arrays:
        """The model before all training."""
        file = self.manifest.start_file(self.out, INITIAL)
        return read_named(checked(self.out, self.manifest, file))

    def current(self) -> Arrays:
        """The model of the last finished training or request, or else the initial one."""
        if self.manifest.current is None:
            return self.initial()
        return read_named(current_phase(self.out, self.manifest).model)

    def require_same_model(self, given: Arrays, whose: str) -> None:
        """Refuse arrays whose names or shapes are not those of the folder's model."""
        unshared = given.keys() ^ self.initial().keys()
        wrong = self.summed.mismatch(given) or min(unshared, default=None)
        if wrong and self.summed.shapes:
            raise InputError(
                f"{whose} another model than {self.out} holds: the array {quoted(wrong)} differs "
                "in its name or shape. For a new model, choose another out."
            )

    def reset_strategy(self) -> None:
        """Clear what the strategy has gathered in training, which holds every site's data."""
        assert self.manifest.app is not None
        names = self.manifest.app.state
        if names and type(self.strategy).__name__ == self.manifest.app.strategy:
            # The strategy may have trained before it was first wrapped.
            first = read_packed(self.out / FIRST_STATE) | unused_state(self.strategy)
            set_attributes(self.strategy, {n: first[n] for n in names if n in first}, cleared=names)

    def replace_first_arrays(self, new: Arrays) -> None:
        """Give the strategy's first state these in place of any others, and drop what it learnt."""
        assert self.manifest.app is not None
        earlier = [self.initial(), *map(read_named, self.out.glob(f"request-*/{INITIAL}")), new]
        known = [pair for arrays in earlier for pair in arrays.items() if pair[1].any()]
        shapes = {array.shape for array in new.values() if array.ndim}

        def swapped(array: Vector) -> Vector:
            return next((new[name] for name, old in known if np.array_equal(old, array)), array)

        def emptied(array: Vector) -> Vector:
            found = swapped(array)
            return np.zeros_like(array) if found is array and array.shape in shapes else found

        first, changing = read_packed(self.out / FIRST_STATE), self.manifest.app.state
        anew = {n: with_arrays(v, emptied if n in changing else swapped) for n, v in first.items()}
        # From now on, every reset puts these attributes back too.
        self.save_if_grown([n for n in first if checksum(first[n]) != checksum(anew[n])])
        write_packed(self.out / FIRST_STATE, anew)

    def uncleared(self) -> list[str]:
        """The strategy's attributes that may hold updates, and that `reset_strategy` must leave."""
        assert self.manifest.app is not None
        return [name for name in unstorable(self.strategy) if name not in self.manifest.app.state]

    def require_strategy_free_of(self, sites: Collection[str]) -> None:
        """Refuse a strategy object that could put these sites' updates back into the model."""
        seen = [site for site in sites if (id(self.strategy), site) in _TRAINED_WITH]
        if seen and (names := self.uncleared()):
            raise InputError(
                f"this {type(self.strategy).__name__} object has trained with site "
                f"{quoted_list(seen)}, and its {quoted_list(names)} cannot be cleared of that. "
                "Wrap a new object of the strategy."
            )

    def note_update(self, site: SiteReply, samples: float) -> None:
        """Note that a site has trained, and on how many samples."""
        assert self.manifest.app is not None
        record = self.manifest.clients.setdefault(site.site, ClientRecord())
        record.classes = {NO_CLASS: round(samples)}
        _TRAINED_WITH[id(self.strategy), site.site] = self.strategy
        if not site.has_audit_hook and site.site not in self.manifest.app.trained_without_hook:
            self.manifest.app.trained_without_hook.append(site.site)
        if site.partitions and site.partitions not in self.manifest.app.partitions:
            self.manifest.app.partitions.append(site.partitions)
            if len(counts := self.manifest.app.partitions) > 1:
                found = finding("repartitioned", first=counts[0], second=counts[1])
                self.reporter.warn(for_operator(found))

    def note_retraining(self) -> None:
        """Note that no round is left in the model from before the sites had their hooks."""
        app = self.manifest.app
        assert app is not None
        hooked = {found.site for found in self.grid.sites.values() if found.has_audit_hook}
        app.trained_without_hook = [site for site in app.trained_without_hook if site not in hooked]

    def _sites_and_state(self) -> tuple[int, ...]:
        app = self.manifest.app
        assert app is not None
        facts = self.manifest.clients, app.state, app.trained_without_hook, app.partitions
        return tuple(map(len, facts))

    def save_if_grown(self, state: Collection[str] = ()) -> None:
        """Save the manifest if it has more sites, or more facts about the app, than was saved."""
        assert self.manifest.app is not None
        self.manifest.app.state = sorted({*self.manifest.app.state, *state})
        for site in {found.site for found in self.grid.sites.values()} - set(self.manifest.clients):
            self.manifest.clients[site] = ClientRecord()
        if self._sites_and_state() != self._saved:
            self.manifest.save(self.out)
            self._saved = self._sites_and_state()
