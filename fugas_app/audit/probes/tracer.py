"""Has the model learnt a keyed trace, such as the noise on the data to forget?"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist, median

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import Tally, Trace
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import CLEARLY, MOST_LEFT, Check, Figures, Probe, Rank

ALARM = 2.5
"""A model that never saw the noise has a |z| beyond this once in 80 times."""
CLEAR = CLEARLY * ALARM
_TYPICAL = NormalDist().inv_cdf(0.75)
"""The median |z| of such a model."""


def z_of(traces: Iterable[Trace | None]) -> float | None:
    """Pool several readings of the tracer into one z. Returns None if any reading is void."""
    given = [trace for trace in traces if trace is not None]
    if not given or any(trace.problem or not trace.variance for trace in given):
        return None
    return sum(t.score for t in given) / math.sqrt(sum(t.variance for t in given))


def p_value(z: float) -> float:
    """Return the p-value of a z. It is two-sided, since a z far below 0 is a trace too."""
    return math.erfc(abs(z) / math.sqrt(2))


def alarm_among(count: int) -> float:
    """The |z| that one of this many readings passes by chance as rarely as one passes `ALARM`."""
    return NormalDist().inv_cdf(1 - p_value(ALARM) / 2 / count) if count > 1 else ALARM


def _original_z(baselines: Baselines) -> list[float]:
    """The original model's z in each keyed trace that counts: the tracer, the canaries, or both."""
    tallies = baselines.original.scores.tallies.values()
    found = [z_of(tally.trace for tally in tallies)]
    if baselines.trusts_canaries:
        found.append(z_of(t.canaries for t in tallies if t.canaries and not t.canaries.problem))
    return [z for z in found if z is not None]


def traces_judged(baselines: Baselines) -> int:
    """How many kinds of trace share the risk of a false alarm."""
    return max(len(_original_z(baselines)), 1)


def chances_to_vouch(baselines: Baselines) -> int:
    """How many bounds share the risk of a false `forgotten`: one per attempt and clear trace."""
    return baselines.looks * max(sum(z > CLEAR for z in _original_z(baselines)), 1)


def z_check(z: float, name: str = "z", key: str = "z", alarm: float = ALARM) -> Check:
    """The check of a z, which is N(0, 1) in a model that never saw the data."""
    check = Check(key, name, Rank.PLANTED, z, 0, alarm, error=1, two_sided=True, relapses=True)
    return replace(check, clearly=CLEAR / alarm)


class TraceProbe(Probe):
    """A keyed trace, which each site reads as a z. A subclass says where its readings are."""

    key: str
    prefix: str
    """How its columns begin."""
    name: str
    unreadable: str
    """The clause for a {client} whose reading has a {problem}."""
    changed: str
    """The clause for {clients} whose reading has another basis than the original's."""

    def __init__(self) -> None:
        own = (f"{self.prefix}_{figure}" for figure in ("z", "p", "share", "share_bound"))
        self.columns = (*own, f"relapse_{self.prefix}_z")

    def trace_in(self, tally: Tally) -> Trace | None:
        """Return a client's reading of the data to forget, if it has one."""
        raise NotImplementedError

    def weakness(self, baselines: Baselines) -> str | None:
        """Say why the trace could not show that the data is gone, whatever the new model is."""
        raise NotImplementedError

    def traces(self, model: Evidence) -> dict[str, Trace]:
        """Return the readings of one model, by client."""
        return {c: t for c, tally in model.scores.tallies.items() if (t := self.trace_in(tally))}

    def problem(self, model: Evidence, original: Evidence) -> str | None:
        """Say why the two models' readings cannot be compared, if that is so."""
        now, then = self.traces(model), self.traces(original)
        for client, trace in (*then.items(), *now.items()):
            if trace.problem:
                return self.unreadable.format(client=quoted(client), problem=trace.problem)
        bases = [{client: trace.basis for client, trace in side.items()} for side in (now, then)]
        changed = {client for client, _ in bases[0].items() ^ bases[1].items()}
        return self.changed.format(clients=quoted_list(changed)) if changed else None

    def reading(self, model: Evidence, original: Evidence, alarm: float = ALARM) -> Check | None:
        """Return the check of all clients' pooled z, if it can be read."""
        z = None if self.problem(model, original) else z_of(self.traces(model).values())
        return None if z is None else z_check(z, self.name, self.key, alarm)

    def by_round(self, tallies: Sequence[Tally]) -> Figures:
        return {f"{self.prefix}_z": z_of(map(self.trace_in, tallies))}

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        now, then = self.reading(model, original), self.reading(original, original)
        if now is None or then is None:
            return {}
        figures: Figures = {"z": now.value, "p": p_value(now.value)}
        if then.excess > 1:  # A share of what was never seen means nothing.
            figures |= {"share": now.value / then.value, "share_bound": now.bound(then)}
        return {f"{self.prefix}_{figure}": value for figure, value in figures.items()}

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        kinds = traces_judged(baselines)
        if (pooled := self.reading(model, baselines.original, alarm_among(kinds))) is None:
            return
        yield pooled
        # One client's trace must not hide among the others', or cancel against it.
        if len(traces := self.traces(model)) > 1:
            for client, trace in traces.items():
                name, key = f"{self.name} at client {quoted(client)}", f"{self.key} {client}"
                own = z_check(z_of([trace]) or 0, name, key, alarm_among(kinds * len(traces)))
                yield replace(own, rank=Rank.SIDE_EFFECT)

    def vouches(self, model: Evidence, baselines: Baselines) -> bool:
        original = baselines.original
        is_read = all(self.reading(side, original) for side in (model, original))
        return is_read and not self.doubt(model, baselines)

    def doubt(self, model: Evidence, baselines: Baselines) -> str | None:
        original = baselines.original
        reason = self.problem(model, original) or self.weakness(baselines)
        now, then = self.reading(model, original), self.reading(original, original)
        if reason or now is None or then is None:
            return reason
        if (bound := now.bound(then, chances_to_vouch(baselines)) or 0) <= MOST_LEFT:
            return None
        return (
            f"{self.name} fell from {then.value:.1f} to {now.value:.1f}, which leaves room for "
            f"{bound:.0%} of the trace"
        )


class Tracer(TraceProbe):
    """The probe that measures how much of the sites' secret noise a model has learnt."""

    key, prefix, name = "tracer", "tracer", "the tracer's z"
    unreadable = "the tracer cannot be read at client {client}: {problem}"
    changed = (
        "the tracer cannot be read: the key or the data of client {clients} is not what the "
        "original was measured with"
    )

    def trace_in(self, tally: Tally) -> Trace | None:
        return tally.trace

    def weakness(self, baselines: Baselines) -> str | None:
        original = baselines.original
        if (seen := self.reading(original, original)) is None or seen.value > CLEAR:
            return self.problem(original, original)
        count = sum(trace.samples for trace in self.traces(original).values())
        return (
            f"the tracer has too little power: on these {count:,} samples even the original's z is "
            f"{seen.value:.1f}, and over {CLEAR:g} is needed"
        )

    def caveats(self, baselines: Baselines) -> Iterator[str]:
        if weakness := self.weakness(baselines):
            yield f"T{weakness[1:]}."
        elif unseen := [
            c for c, t in self.traces(baselines.original).items() if (z_of([t]) or 0) <= ALARM
        ]:
            yield (
                "The tracer speaks for the data as a whole. By itself, that of client "
                f"{quoted_list(unseen)} leaves too little trace to be seen."
            )


def forecast(baselines: Baselines, alone: bool = True) -> Iterator[str]:
    """Say what the tracer will be able to show. It is `alone` if no canaries could vouch."""
    tracer, original = Tracer(), baselines.original
    if weakness := tracer.weakness(baselines):
        yield f"T{weakness[1:]}." + (" The verdict cannot be forgotten." if alone else "")
    elif seen := tracer.reading(original, original):
        yield (
            f"The tracer sees this data with z = {seen.value:.1f}. If it is removed, the audit can "
            f"expect to show that at most {z_check(_TYPICAL).bound(seen):.0%} of the trace remains."
        )


def outlook(tallies: Mapping[str, Tally], alone: bool = True) -> Iterator[str]:
    """Say, after a training, for which requests the tracer is strong enough to give a verdict."""
    seen = {c: z for c, tally in tallies.items() if (z := z_of([tally.kept_trace])) is not None}
    if not seen:
        return
    typical = median(seen.values())
    yield f"The tracer's z is {min(seen.values()):.1f} to {max(seen.values()):.1f} by client."
    if alone and (weak := [client for client, z in seen.items() if z <= CLEAR]):
        yield f"A verdict needs over {CLEAR:g}, so it is too weak at client {quoted_list(weak)}."
    if typical > CLEAR:
        yield f"A sample request must cover over {(CLEAR / typical) ** 2:.0%} of a typical client."
