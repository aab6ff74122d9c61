"""The record of what each contributor's updates still amount to in today's model.

The model is what is left of its first weights, less the contributors' sums: θ = B − Σ Aₖ. Today a
contributor is one client. B is θ_init until weight decay scales it. Only this class
changes a sum, so only this class has to keep that identity true.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import NamedTuple, cast

import numpy as np

from strategies.core.server_optimizer import ServerOptimizer
from strategies.core.updates import RoundUpdates, Vector, norm

START = ""
"""The key under which B is stored, once it differs from θ_init. No client can have this id."""
MOMENTUM = "\x01"
"""Before a contributor's id: the key of its share of a server's momentum. No id begins so."""
TOLERANCE = 0.01
"""The identity holds if no more than this share of what was learnt is in nobody's sum."""
_ROUNDING, _FADED = 1e-5, 1e-3


class Sum(NamedTuple):
    """All that one contributor has added to the model."""

    vector: Vector
    """Aₖ, on the trainable weights."""
    loss: float
    """The contributor's mean training loss in the last round that it took part in."""


class Momentum(NamedTuple):
    """A server's rule for one round: m ← kept · m + the updates, and the step is gain · m."""

    kept: float
    gain: Vector
    cap: float | None
    """For an adaptive rule, the most that one contributor is taken to move a weight."""

    @property
    def lasting(self) -> float:
        """`kept`, within the range in which a momentum fades."""
        return min(max(self.kept, 0), 0.999)

    def step(self, moment: Vector) -> Vector:
        """One contributor's step. `ServerOptimizer.split_step` gives the reason for the cap."""
        step = self.gain * moment
        return step if self.cap is None else step.clip(-self.cap, self.cap)

    def rest(self, moment: Vector) -> Vector:
        """All later steps that a share of the momentum makes, if nothing is added to it."""
        return self.lasting / (1 - self.lasting) * self.step(moment)


class Contributions(Mapping[str, Sum]):
    """Keeps one sum per contributor, in a dict or in any mapping that stores them on disk.

    `initial` is θ_init. Where it is not given, it follows from the identity.
    """

    def __init__(
        self, store: Mapping[str, Sum] | None = None, initial: Vector | None = None
    ) -> None:
        self.store = cast(MutableMapping[str, Sum], {} if store is None else store)
        self.initial = initial
        self._present: set[str] | None = None

    def start(self, model: Vector) -> Vector:
        """B: what is left of the first weights in `model`, which the sums belong to."""
        if START in self.store:
            return self.store[START].vector
        return model + self.total() if self.initial is None else self.initial

    def total(self, contributors: Collection[str] | None = None) -> Vector:
        """Add up the sums of these contributors, or of all. With none, it is a single zero."""
        chosen = [name for name in self if contributors is None or name in contributors]
        return sum((self[name].vector for name in chosen), np.zeros(1, np.float32))

    def unattributed(self, model: Vector, tolerance: float = TOLERANCE) -> Vector | None:
        """What the model holds that is in nobody's sum, or None if the identity holds."""
        if (total := self.total()).size not in (1, model.size):  # They are another model's sums.
            return model
        learnt = self.start(model) - model
        rest = learnt - total
        return rest if norm(rest) > tolerance * norm(learnt) + _ROUNDING * norm(model) else None

    def add(
        self,
        updates: RoundUpdates,
        weights: Vector,
        model: Callable[[], Vector],
        optimizer: ServerOptimizer | None = None,
    ) -> Vector:
        """Book a round in which each retained update entered the mean with the given weight.

        `model` gives θ as the round began. Returns the step that the booked parts add up to.
        """
        decay = updates.decay(weights)
        before = model() if decay else np.zeros(1, np.float32)
        parts = _parts(updates, weights, before)
        if optimizer is None:
            if decay:
                self.scale(1 - decay, before)
            return decay * before + self._grow(parts, updates.losses)
        # The optimizer holds the decay back with all else, so each sum's decay goes through it.
        own = dict(parts)
        pushes = {name: own.pop(name, 0) - decay * self[name].vector for name in self} | own
        if not decay and START not in self.store:
            return self._grow(iter(optimizer.split_step(pushes).items()), updates.losses)
        start = self.start(before)
        steps = optimizer.split_step(pushes | {START: decay * start})
        self.store[START] = Sum(start - steps[START], 0)
        return steps.pop(START) + self._grow(iter(steps.items()), updates.losses)

    def add_with_momentum(
        self, updates: RoundUpdates, weights: Vector, model: Vector, rule: Momentum
    ) -> Vector:
        """Like `add`, but each share of the momentum is in the store, and one at a time in memory.

        Returns the whole momentum. No sum is touched for a contributor that stays away.
        """
        self.recall(present := updates.retained.clients, rule)
        decay, start = updates.decay(weights), self.start(model)
        pool, clock = self.store.get(MOMENTUM + START, Sum(0 * start, 1))
        moving, kept = self._moving(), rule.kept
        for name in moving.difference(present):  # The rest of its steps are booked in advance.
            moment = self.store[MOMENTUM + name].vector
            self.store[MOMENTUM + name] = Sum(moment, clock)
            pool, start = pool + moment, start + self._grow(iter([(name, rule.rest(moment))]), {})
        pool, own_decay = kept * pool + decay * start, decay
        if decay and set(self).difference(present):  # So the sums decay at once, which writes none.
            factor = 1 - min(decay * float(np.median(rule.gain)) / (1 - rule.lasting), 0.5)
            self.scale(factor, model)
            pool, start = pool - decay * (start - model), model + factor * (start - model)
            kept, own_decay = kept / factor, 0
        total, capped, size = pool, rule.step(pool), abs(rule.step(pool))
        for name, moment in _parts(updates, weights, model):
            if name in moving:
                moment = moment + kept * self.store[MOMENTUM + name].vector
            if own_decay and name in self:
                moment = moment - own_decay * self[name].vector
            self.store[MOMENTUM + name] = Sum(moment, 0)
            total, capped, size = (
                total + moment,
                capped + (own := rule.step(moment)),
                size + abs(own),
            )
        share = np.divide(rule.gain * total - capped, size, out=0 * start, where=size > 0)

        def step_of(moment: Vector) -> Vector:
            return (own := rule.step(moment)) + share * abs(own)

        self._grow(((name, step_of(self.store[MOMENTUM + name].vector)) for name in present), {})
        if pool.any() or MOMENTUM + START in self.store:
            self.store[MOMENTUM + START] = Sum(pool, clock - math.log(rule.lasting or 1e-9))
            self.store[START] = Sum(start - step_of(pool), 0)
        self._present = set(present)
        return total

    def _moving(self) -> set[str]:
        """Those whose share of the momentum is their own. The others' is in that of `START`.

        In place of a loss, a share notes when it went there, on a clock that runs as it fades.
        """
        if self._present is None:
            shares = (name for name in self if MOMENTUM + name in self.store)
            self._present = {name for name in shares if not self.store[MOMENTUM + name].loss}
        return self._present

    def recall(self, names: Collection[str], rule: Momentum) -> None:
        """Take back these contributors' steps that were booked in advance, and are not yet made."""
        if MOMENTUM + START not in self.store:
            return
        (pool, clock), start = self.store[MOMENTUM + START], self.store[START].vector
        for name in (away := set(names) - self._moving()):
            moment, since = self.store.get(MOMENTUM + name, Sum(pool, -math.inf))
            if (left := math.exp(since - clock)) > _FADED:
                self.store[MOMENTUM + name] = Sum(moment := left * moment, 0)
                start = start + self._grow(iter([(name, -rule.rest(moment))]), {})
                pool = pool - moment
                self._moving().add(name)
        if away & self._moving():
            self.store[MOMENTUM + START], self.store[START] = Sum(pool, clock), Sum(start, 0)

    def total_momentum(self) -> Vector:
        """Add up the shares that `add_with_momentum` keeps. With none, it is a single zero."""
        shares = (self.store.get(MOMENTUM + name) for name in [START, *sorted(self._moving())])
        return sum((share.vector for share in shares if share), np.zeros(1, np.float32))

    def _grow(self, parts: Iterator[tuple[str, Vector]], losses: Mapping[str, float]) -> Vector:
        total = np.zeros(1, np.float32)
        for name, part in parts:
            total = total + part
            earlier = self.get(name)
            loss = losses.get(name, earlier.loss if earlier else 0)
            self.store[name] = Sum(part + earlier.vector if earlier else part, loss)
        return total

    def scale(self, factor: float, model: Vector) -> None:
        """Follow the model as it becomes factor · model."""
        start = self.start(model)
        # A store on disk scales its sums without writing each anew.
        if scale_lazily := getattr(self.store, "scale", None):
            scale_lazily(factor)
        else:
            self.store.update({n: Sum(factor * s.vector, s.loss) for n, s in self.items()})
        self.store[START] = Sum(factor * start, 0)

    def take_back(
        self, contributors: Collection[str], passed_on: Callable[[Vector], Vector] | None = None
    ) -> None:
        """Note that these contributors' sums leave the model, so that they begin anew.

        If some of it stays in the model, `passed_on` gives another contributor's share of that.
        """
        for name in self:
            vector, loss = self[name]
            if name in contributors:
                self.store[name] = Sum(np.zeros_like(vector), loss)
            elif passed_on:
                self.store[name] = Sum(vector + passed_on(vector), loss)

    def balance(self, model: Vector, counts: Mapping[str, int]) -> None:
        """Make the identity hold, by sharing out by sample counts what is in nobody's sum.

        Left by itself, it could be worked out from the model and the sums, and after a request it
        is the leaving client's.
        """
        if (rest := self.unattributed(model, tolerance=0)) is None:
            return
        samples = sum(counts.get(name, 0) for name in self)
        # Mere rounding must not make it seem that a contributor has moved a weight.
        is_rounding = np.abs(rest) <= _ROUNDING * (np.abs(model) + np.abs(self.start(model)))

        def part(name: str) -> Vector:
            stays_zero = is_rounding & (self[name].vector == 0)
            return np.where(stays_zero, 0, counts[name] / samples * rest)

        self._grow(((name, part(name)) for name in self if counts.get(name)), {})

    def __getitem__(self, contributor: str) -> Sum:
        return self.store[contributor]

    def __contains__(self, contributor: object) -> bool:
        return contributor != START and contributor in self.store

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(name for name in self.store if name and name[0] != MOMENTUM))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _parts(updates: RoundUpdates, weights: Vector, model: Vector) -> Iterator[tuple[str, Vector]]:
    """Each client's weighted update, without what weight decay alone would have done."""
    rows = updates.retained
    for client, weight, update in zip(rows.clients, weights.tolist(), rows, strict=True):
        if client in updates.decays:
            share, rounding = updates.decays[client]
            update -= share * model
            # Where only the decay moved a weight, the sum must say that the client never did.
            update[np.abs(update) <= rounding * np.abs(model)] = 0
        update *= weight
        yield client, update


def obstacle(
    record: Contributions,
    model: Vector,
    holders: Collection[str],
    kept: Mapping[str, int],
    drawn: bool = True,
) -> str | None:
    """Say why the `holders`' sums cannot be taken out of `model`, if they cannot.

    `kept` counts the samples that each client retains. `drawn` is as in `Training`.
    """
    if not record:
        return "there is no record of what each client added"
    if not (drawn or all(client in record for client in holders)):
        return "the data is not in the sums, and the first weights may know it"
    if 2 * sum(kept.get(client, 0) for client in holders) > sum(kept.values()):
        return "the clients with this data also hold most of the rest"
    if record.unattributed(model) is not None:
        return "the recorded sums do not add up to the model"
    return None
