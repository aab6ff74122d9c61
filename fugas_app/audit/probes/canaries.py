"""Does the model know the labels of the leaving clients' canaries?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from clients.common.errors import quoted_list
from clients.protocol.instructions import NOT_WHOLE, Tally, Trace
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import Check, Figures, Rank
from fugas_app.audit.probes.tracer import ALARM, CLEAR, TraceProbe, z_check, z_of
from strategies import RETRAININGS, TRUSTED_METHODS


def trusts_canaries(methods: Sequence[str]) -> bool:
    """Whether canaries speak for the data after these methods, which ran in this order."""
    return bool({*methods[-1:]} & {*RETRAININGS}) or {*methods} <= {*TRUSTED_METHODS}


def _partly_leaving(model: Evidence) -> list[str]:
    tallies = model.scores.tallies.items()
    return [c for c, tally in tallies if tally.canaries and tally.canaries.problem == NOT_WHOLE]


def _quantised_z(model: Evidence) -> float | None:
    return z_of(tally.quantised_canaries for tally in model.scores.tallies.values())


class Canaries(TraceProbe):
    """The probe that measures how well a model knows the labels of made-up samples."""

    key, prefix, name = "canaries", "canary", "the canaries' z"
    unreadable = "the canaries of client {client} cannot be read: {problem}"
    changed = "the canaries of client {clients} are not those that the original was measured with"

    def __init__(self) -> None:
        super().__init__()
        self.columns += ("quantised_canary_z",)

    def trace_in(self, tally: Tally) -> Trace | None:
        """Only a client that leaves as a whole has a reading."""
        return tally.canaries if tally.canaries and tally.canaries.problem != NOT_WHOLE else None

    def weakness(self, baselines: Baselines) -> str | None:
        original = baselines.original
        if partly := _partly_leaving(original):
            return (
                "canaries speak only for a whole client, and say nothing of the samples or classes "
                f"at client {quoted_list(partly)}"
            )
        if (seen := self.reading(original, original)) is None:
            return self.problem(original, original)
        if not baselines.trusts_canaries:
            return "under this method, canaries cannot stand for ordinary data"
        if not baselines.starts_clean:
            return "canaries say nothing of what the starting weights had learnt of the data"
        if seen.value <= CLEAR:
            return (
                f"the canaries have too little power: even the original's z is {seen.value:.1f}, "
                f"and over {CLEAR:g} is needed"
            )
        # A client whose own canaries were never clear must not pass on the others' strength.
        if weak := [c for c, t in self.traces(original).items() if (z_of([t]) or 0) <= CLEAR]:
            return (
                f"the canaries of client {quoted_list(weak)} have too little power: even the "
                f"original's z is not over {CLEAR:g}"
            )
        return None

    def reading(self, model: Evidence, original: Evidence, alarm: float = ALARM) -> Check | None:
        check = super().reading(model, original, alarm)
        # Where they cover only a part of the request, they can show a trace but vouch for nothing.
        rank = Rank.SIDE_EFFECT if _partly_leaving(original) else Rank.CANARIES
        return check and replace(check, rank=rank)

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        figures = super().figures(model, original)
        return figures and figures | {"quantised_canary_z": _quantised_z(model)}

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        found = list(super().checks(model, baselines)) if baselines.trusts_canaries else []
        if found and (z := _quantised_z(model)) is not None:
            at_four_bits = z_check(z, "the canaries' z at 4 bits", "4 bits", found[0].tolerance)
            found.insert(1, replace(at_four_bits, rank=Rank.SIDE_EFFECT, relapses=False))
        yield from found

    def doubt(self, model: Evidence, baselines: Baselines) -> str | None:
        return super().doubt(model, baselines) if self.traces(baselines.original) else None

    def objection(self, model: Evidence, baselines: Baselines) -> str | None:
        now = self.reading(model, baselines.original)
        if baselines.trusts_canaries or now is None or not now.alarmed:
            return None
        return (
            f"the canaries' z is still {now.value:.1f}, so some of what the client taught remains; "
            "but this method is not given the canaries, and they cannot speak for the data"
        )

    def caveats(self, baselines: Baselines) -> Iterator[str]:
        if reason := self.weakness(baselines):
            yield f"{reason[0].upper()}{reason[1:]}."


def canary_forecast(baselines: Baselines) -> tuple[bool, str | None]:
    """Say whether the canaries could vouch for a request, before anything is unlearned, and why."""
    canaries = Canaries()
    if reason := canaries.weakness(baselines):
        return False, f"{reason[0].upper()}{reason[1:]}."
    seen = canaries.reading(baselines.original, baselines.original)
    if seen is None:
        return False, None
    return True, f"The canaries show this data with z = {seen.value:.1f}."
