"""What a training and a request of a user's app share: the strategy, the grid and the folder."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from weakref import WeakValueDictionary

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from clients.common.errors import InputError, quoted, quoted_list
from clients.protocol.instructions import EVERY_SITE
from clients.protocol.own_app import PeopleOrder, SiteOrder, SiteReply
from clients.protocol.problems import NO_CLASS
from fugas_app.audit.findings import finding, for_operator
from fugas_app.errors import RunError, absence_error
from fugas_app.events import Reporter
from fugas_app.forgettable import strategy_state as state
from fugas_app.forgettable.arrays import (
    Arrays,
    SummedArrays,
    are_equal,
    differing_array,
    read_named,
)
from fugas_app.forgettable.older_api import OlderStrategy, Ready
from fugas_app.forgettable.packing import checksum
from fugas_app.forgettable.site_grid import SiteGrid, waited_for
from fugas_app.forgettable.strategy_reset import OldArrays, following, read_packed, write_packed
from fugas_app.store.files import sha256_of
from fugas_app.store.inbox import inbox_names, read_inbox
from fugas_app.store.integrity import checked, current_phase
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import AppRecord, ClientRecord, LedgerRequest
from fugas_app.store.phase import FIRST_STATE, INITIAL, PhaseFolder

WITHOUT = "without=[its id]"
_TRAINED_WITH: WeakValueDictionary[tuple[int, str], Strategy] = WeakValueDictionary()
"""Holds a strategy under its `id` and a site, once it has seen that site's update."""


def state_order(manifest: Manifest, attempt: LedgerRequest | None = None) -> SiteOrder:
    """Name the sites' state of an attempt, or of the current model, and those that can go."""

    def name(request: LedgerRequest | None) -> str:
        return f"{request.requested_at} {request.number}" if request else ""

    retrainings = [request for request in manifest.ledger if request.clean]
    current = next((r for r in reversed(retrainings) if r.status == "done"), None)
    spent = [
        r for r in (None, *retrainings) if r is not current and not (r and r.status == "pending")
    ]
    return SiteOrder(state=name(attempt or current), drop=tuple(map(name, spent)))


class AppRun:
    """One call of `Forgettable.start` or `forget`, on a folder that it has locked."""

    def __init__(
        self,
        strategy: Strategy,
        grid: Grid,
        out: Path,
        manifest: Manifest,
        reporter: Reporter,
        timeout: float,
    ) -> None:
        self.strategy, self.out, self.manifest, self.reporter = strategy, out, manifest, reporter
        self._attempt: LedgerRequest | None = None
        self._wait = timeout
        self.grid = SiteGrid(grid, self._hidden, reporter.warn, timeout)
        self.grid.order, self.grid.people_for = state_order(manifest), self.people_for
        self._people: tuple[object, dict[str, str]] = None, {}
        self.weight_key: str = state.setting_of(strategy, "weighted_by_key", "num-examples")
        if isinstance(strategy, OlderStrategy):
            self.grid.handshake_types = ["get_properties"]
        elif not (state.setting_of(strategy, "fraction_evaluate", 1) or self.barred()):
            self.grid.handshake_types.reverse()  # The app may well have no evaluate handler.
        self._saved = self._sites_and_state()

    @property
    def record(self) -> AppRecord:
        """What the manifest knows of the app."""
        assert self.manifest.app is not None
        return self.manifest.app

    def barred(self) -> Collection[str]:
        """The sites that are left out: above all those that asked, also from another process."""
        if inbox_names(self.out) != {request.name for request in self.manifest.inbox}:
            known = {request.name: request for request in self.manifest.inbox}
            self.manifest.inbox = [known.get(r.name, r) for r in read_inbox(self.out)]
        without = self._attempt.without if self._attempt else ()
        return {*self.manifest.requested().clients, *without}

    def people_for(self, site: str) -> PeopleOrder | None:
        """The people whom a site must leave out, if there are any."""
        if self._people[0] is not (inbox := self.manifest.inbox):  # Each change makes a new list.
            self._people = inbox, dict(self.manifest.barred_people())
        barred = tuple(filter(None, map(self._people[1].get, (EVERY_SITE, site))))
        shared = self.manifest.settings.data.shared_ids
        return PeopleOrder(barred=barred, shared_ids=shared) if barred else None

    def _hidden(self) -> Collection[str]:
        """A request uses only sites that have trained. A new one could be a leaver, renamed."""
        connected = {found.site for found in self.grid.sites.values()} if self._attempt else set()
        return {*self.barred(), *(connected - self.trained_sites())}

    def trained_sites(self) -> set[str]:
        """The sites whose updates are or were in a model."""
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
        return self.trained_sites() - {*self.barred(), *self.grid.connected().values()}

    def begin_attempt(self, request: LedgerRequest, wait: float) -> None:
        """Give the sites that stay `wait` seconds to connect. From now on, rounds are for it."""
        self._attempt, self.grid.sorts_replies = request, True
        self.await_sites(request.clean, wait)
        if new := set(self._hidden()) - set(self.barred()):
            self.reporter.warn(f"Site {quoted_list(new)} has never trained, and takes no part.")

    def await_sites(
        self, needs_all: bool, wait: float | None = None, but: Collection[str] = ()
    ) -> None:
        """Wait for the sites that stay, by default for as long as last time."""
        self._wait = self._wait if wait is None else wait
        if not waited_for(lambda: self.absent() <= set(but), self._wait) and needs_all:
            absent = sorted(self.absent() - set(but))
            raise absence_error(dict.fromkeys(absent, "it is not connected"), WITHOUT)
        if not self.grid.get_node_ids():
            raise RunError(f"no remaining site connected within {self._wait:g} s.")

    def use_own_state(self, attempt: LedgerRequest, anew: bool) -> None:
        """Have the sites set their state aside, and work with that of this attempt."""
        order = state_order(self.manifest, attempt)
        if anew or order.state != self.grid.order.state:
            self.grid.tell(order.model_copy(update={"anew": anew}))

    def await_round(self, number: int, arrays: Arrays) -> None:
        """Under the older API, wait until Flower's own loop begins a round."""
        if isinstance(self.strategy, OlderStrategy):
            self.strategy.choosing_sites = self.choosing_sites
            self.strategy.proxies.pause(Ready(number, arrays))

    @contextmanager
    def choosing_sites(self, passes_over_absent: bool = False) -> Iterator[None]:
        """A `with` block in which the strategy chooses among the sites that there are to be.

        It would pass over a site that has dropped out, so a retraining waits for that one first.
        """
        away = set(self._hidden()) & self.manifest.clients.keys() | set(self.barred())
        if self._attempt and self._attempt.clean:
            self.await_sites(needs_all=True)
        elif self._attempt or passes_over_absent:
            away |= self.absent()
        staying, polls = len(self.manifest.clients) - len(away), list[float]()

        def limit_wait() -> None:
            polls.append(time.monotonic())
            is_long = len(polls) > 3 and polls[-1] - polls[0] > max(self._wait, 2)
            if is_long and (away or passes_over_absent):
                absent = self.absent()
                cause = f"site {quoted_list(absent)} is away" if absent else f"{staying} are left"
                raise RunError(f"{type(self.strategy).__name__} waits for more sites, and {cause}.")

        lowered = state.lowered_minimums(
            self.strategy, math.inf if self._attempt else len(away), staying
        )
        self.grid.on_poll = limit_wait
        try:
            with state.changed_for_now(self.strategy, lowered):
                yield
        finally:
            self.grid.on_poll = lambda: None

    @cached_property
    def _first_rounds_samples(self) -> list[int]:
        rows = PhaseFolder(self.out / self.manifest.trainings[0].folder).rows()
        return [row["samples"] for row in rows if row["samples"]]

    def is_imported(self) -> bool:
        """Whether the first training was made without us, and only its model is on record."""
        first = PhaseFolder(self.out / self.manifest.trainings[0].folder)
        return first.done and first.summary().rounds > len(first.rows())

    def is_noised(self) -> bool:
        """Whether the rounds are under differential privacy, at the server or at any site."""
        at_sites = (found.is_noised for found in self.grid.sites.values())
        return bool(state.central_dp(self.strategy)) or any(at_sites)

    def aggregating(self, counts: Collection[float]) -> AbstractContextManager[None]:
        """A `with` block in which central DP hides sites with these samples as well as it did."""
        noise = {}
        if counts and state.central_dp(self.strategy) and (barred := self.barred()):
            trained = self.trained_sites()
            shrunk_by = len(trained | set(barred)) / max(len(trained - set(barred)), 1)
            if self._first_rounds_samples:
                shrunk_by = fmean(self._first_rounds_samples) / sum(counts)
            noise = state.noise_for(self.strategy, len(counts), shrunk_by)
        return state.changed_for_now(self.strategy, noise)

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
        if wrong := differing_array(self.initial(), given):
            raise InputError(
                f"{whose} another model than {self.out} holds: the array {quoted(wrong)} differs "
                "in its name or shape. For a new model, choose another out."
            )

    def reset_strategy(self, model: Arrays, first: Arrays | None = None) -> None:
        """Clear what the strategy has gathered of the sites' data, to go on from `model`.

        `first` are the arrays that its first state belongs to, if they are not yet the run's.
        """
        names, values = self.record.state, {}
        if type(self.strategy).__name__ != self.record.strategy:
            return
        if names:
            stored, first = read_packed(self.out / FIRST_STATE), first or self.initial()
            values = {n: following(stored[n], first, model) for n in names if n in stored}
        # The strategy may have trained before it was first wrapped.
        state.set_attributes(
            self.strategy, values | state.unused_state(self.strategy, model), names
        )

    def _old_arrays(self, new: Arrays, old_model: Arrays | None = None) -> OldArrays:
        earlier = map(read_named, self.out.glob(f"request-*/{INITIAL}"))
        return OldArrays([old_model or self.current(), self.initial(), *earlier], new)

    def replace_old_arrays(
        self, new: Arrays, drops_state: bool, old_model: Arrays | None = None
    ) -> None:
        """From now on, let each reset give the strategy `new` in place of any old model's arrays.

        With `drops_state`, whatever else its first state had learnt goes too.
        """
        old, changing = self._old_arrays(new, old_model), self.record.state
        holding = {n: v for n, v in state.storable(self.strategy).items() if old.are_in(v)}
        holding = {name: value for name, value in holding.items() if name not in changing}
        first = holding | read_packed(self.out / FIRST_STATE)
        anew = {n: old.replaced_in(v, drops_state and n in changing) for n, v in first.items()}
        changed = [n for n in first if checksum(first[n]) != checksum(anew[n])]
        self.save_if_grown([*holding, *changed])
        if holding or changed:
            write_packed(self.out / FIRST_STATE, anew)

    def uncleared(self) -> dict[str, object]:
        """The strategy's attributes that may hold updates, and that `reset_strategy` must leave."""
        found = state.unstorable(self.strategy)
        return {name: found[name] for name in found.keys() - self.record.state}

    def require_strategy_free_of(self, sites: Collection[str], new: Arrays | None = None) -> None:
        """Refuse a strategy object that could put these sites' updates back into the model.

        A retraining gives the arrays that it begins from, as `new`.
        """
        seen = [site for site in sites if (id(self.strategy), site) in _TRAINED_WITH]
        names, past = self.uncleared(), f"has trained with site {quoted_list(seen)}"
        if names and new and not seen:
            old, past = self._old_arrays(new), "holds what the old model had learnt"
            names = {n: v for n, v in names.items() if old.are_in(v, self.is_imported())}
        if names and (seen or new):
            raise InputError(
                f"this {type(self.strategy).__name__} object {past}, and its {quoted_list(names)} "
                "cannot be cleared of that. Wrap a new object, built from the first arrays."
            )

    def note_update(self, site: SiteReply, samples: float) -> None:
        """Note that a site has trained, and on how many samples."""
        record = self.manifest.clients.setdefault(site.site, ClientRecord())
        record.classes = {NO_CLASS: round(samples)}
        _TRAINED_WITH[id(self.strategy), site.site] = self.strategy
        # Only an undoing's verdict needs this, and each new name costs a saving of the manifest.
        is_unhooked = self.manifest.settings.record.sums and not site.has_audit_hook
        if is_unhooked and site.site not in self.record.trained_without_hook:
            self.record.trained_without_hook.append(site.site)
        if site.partitions and site.partitions not in self.record.partitions:
            self.record.partitions.append(site.partitions)
            if len(counts := self.record.partitions) > 1:
                found = finding("repartitioned", first=counts[0], second=counts[1])
                self.reporter.warn(for_operator(found))

    def note_retraining(self) -> None:
        """Note that no round is left in the model from before the sites had their hooks."""
        hooked = {found.site for found in self.grid.sites.values() if found.has_audit_hook}
        self.record.trained_without_hook = sorted(set(self.record.trained_without_hook) - hooked)

    def _sites_and_state(self) -> tuple[int, ...]:
        facts = self.record.state, self.record.trained_without_hook, self.record.partitions
        return tuple(map(len, (self.manifest.clients, *facts)))

    def save_if_grown(self, state: Collection[str] = ()) -> None:
        """Save the manifest if it has more sites, or more facts about the app, than was saved."""
        self.record.state = sorted({*self.record.state, *state})
        for site in {found.site for found in self.grid.sites.values()} - set(self.manifest.clients):
            self.manifest.clients[site] = ClientRecord()
        if self._sites_and_state() != self._saved:
            self.manifest.save(self.out)
            self._saved = self._sites_and_state()
