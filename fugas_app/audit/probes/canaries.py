"""Does the model know the labels of the leaving clients' canaries?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import NOT_WHOLE, Tally, Trace
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import MOST_LEFT, Check, Figures, Probe, Rank
from fugas_app.audit.probes.tracer import (
    ALARM,
    CLEAR,
    alarm_among,
    chances_to_vouch,
    p_value,
    traces_judged,
    z_check,
    z_of,
)
from strategies import RETRAININGS, TRUSTED_METHODS


def trusts_canaries(methods: Sequence[str]) -> bool:
    """Whether canaries speak for the data after these methods, which ran in this order."""
    return bool({*methods[-1:]} & {*RETRAININGS}) or {*methods} <= {*TRUSTED_METHODS}


def _traces(tallies: dict[str, Tally]) -> dict[str, Trace]:
    """The readings of the clients that leave as a whole."""
    found = {client: tally.canaries for client, tally in tallies.items()}
    return {c: trace for c, trace in found.items() if trace and trace.problem != NOT_WHOLE}


def _partly_leaving(model: Evidence) -> list[str]:
    tallies = model.scores.tallies
    return [c for c, tally in tallies.items() if tally.canaries and c not in _traces({c: tally})]


def _problem(model: Evidence, original: Evidence) -> str | None:
    now, then = _traces(model.scores.tallies), _traces(original.scores.tallies)
    for client, trace in (*then.items(), *now.items()):
        if trace.problem:
            return f"the canaries of client {quoted(client)} cannot be read: {trace.problem}"
    bases = [{client: trace.basis for client, trace in side.items()} for side in (now, then)]
    if changed := {client for client, _ in bases[0].items() ^ bases[1].items()}:
        return (
            f"the canaries of client {quoted_list(changed)} are not those that the original was "
            "measured with"
        )
    return None


def _reading(model: Evidence, original: Evidence, alarm: float = ALARM) -> Check | None:
    z = None if _problem(model, original) else z_of(_traces(model.scores.tallies).values())
    if z is None:
        return None
    # Where they cover only a part of the request, canaries can show a trace but vouch for nothing.
    rank = Rank.SIDE_EFFECT if _partly_leaving(original) else Rank.CANARIES
    return replace(z_check(z, "the canaries' z", "canaries", alarm), rank=rank)


def _quantised_z(model: Evidence) -> float | None:
    return z_of(tally.quantised_canaries for tally in model.scores.tallies.values())


def _cannot_vouch(baselines: Baselines) -> str | None:
    """Say why the canaries could not show that the data is gone, whatever the new model is."""
    original = baselines.original
    if partly := _partly_leaving(original):
        return (
            "canaries speak only for a whole client, and say nothing of the samples or classes at "
            f"client {quoted_list(partly)}"
        )
    if (seen := _reading(original, original)) is None:
        return _problem(original, original)
    if not baselines.trusts_canaries:
        return "under this method, canaries cannot stand for ordinary data"
    if not baselines.starts_clean:
        return "canaries say nothing of what the starting weights had learnt of the data"
    if seen.value <= CLEAR:
        return (
            f"the canaries have too little power: even the original's z is {seen.value:.1f}, and "
            f"over {CLEAR:g} is needed"
        )
    # A client whose own canaries were never clear must not pass on the others' strength.
    own = {c: z_of([trace]) or 0 for c, trace in _traces(original.scores.tallies).items()}
    if weak := [client for client, z in own.items() if z <= CLEAR]:
        return (
            f"the canaries of client {quoted_list(weak)} have too little power: even the "
            f"original's z is not over {CLEAR:g}"
        )
    return None


class Canaries(Probe):
    """The probe that measures how well a model knows the labels of made-up samples."""

    columns = (
        "canary_z",
        "canary_p",
        "canary_share",
        "canary_share_bound",
        "relapse_canary_z",
        "quantised_canary_z",
    )

    def by_round(self, tallies: Sequence[Tally]) -> Figures:
        return {"canary_z": z_of(_traces({str(n): t for n, t in enumerate(tallies)}).values())}

    def figures(self, model: Evidence, original: Evidence) -> Figures:
        now, then = _reading(model, original), _reading(original, original)
        if now is None or then is None:
            return {}
        figures: Figures = {"canary_z": now.value, "canary_p": p_value(now.value)}
        figures["quantised_canary_z"] = _quantised_z(model)
        if then.excess > 1:
            figures |= {
                "canary_share": now.value / then.value,
                "canary_share_bound": now.bound(then),
            }
        return figures

    def checks(self, model: Evidence, baselines: Baselines) -> Iterator[Check]:
        kinds = traces_judged(baselines)
        pooled = _reading(model, baselines.original, alarm_among(kinds))
        if pooled is None or not baselines.trusts_canaries:
            return
        yield pooled
        if (z := _quantised_z(model)) is not None:
            at_four_bits = z_check(z, "the canaries' z at 4 bits", "4 bits", pooled.tolerance)
            yield replace(at_four_bits, rank=Rank.SIDE_EFFECT, relapses=False)
        if len(traces := _traces(model.scores.tallies)) > 1:
            for client, trace in traces.items():
                name, key = f"the canaries' z at client {quoted(client)}", f"canaries {client}"
                own = z_check(z_of([trace]) or 0, name, key, alarm_among(kinds * len(traces)))
                yield replace(own, rank=Rank.SIDE_EFFECT)

    def vouches(self, model: Evidence, baselines: Baselines) -> bool:
        original = baselines.original
        now, then = _reading(model, original), _reading(original, original)
        if now is None or then is None or _cannot_vouch(baselines):
            return False
        return (now.bound(then, chances_to_vouch(baselines)) or 0) <= MOST_LEFT

    def doubt(self, model: Evidence, baselines: Baselines) -> str | None:
        original = baselines.original
        if not _traces(original.scores.tallies) or self.vouches(model, baselines):
            return None
        reason = _problem(model, original) or _cannot_vouch(baselines)
        now, then = _reading(model, original), _reading(original, original)
        if reason or now is None or then is None:
            return reason
        return (
            f"the canaries' z fell from {then.value:.1f} to {now.value:.1f}, which leaves room for "
            f"{now.bound(then, chances_to_vouch(baselines)):.0%} of the trace"
        )

    def objection(self, model: Evidence, baselines: Baselines) -> str | None:
        now = _reading(model, baselines.original)
        if baselines.trusts_canaries or now is None or not now.alarmed:
            return None
        return (
            f"the canaries' z is still {now.value:.1f}, so some of what the client taught remains; "
            "but this method is not given the canaries, and they cannot speak for the data"
        )

    def caveats(self, baselines: Baselines) -> Iterator[str]:
        if reason := _cannot_vouch(baselines):
            yield f"{reason[0].upper()}{reason[1:]}."


def canary_forecast(baselines: Baselines) -> tuple[bool, str | None]:
    """Say whether the canaries could vouch for a request, before anything is unlearned, and why."""
    if reason := _cannot_vouch(baselines):
        return False, f"{reason[0].upper()}{reason[1:]}."
    seen = _reading(baselines.original, baselines.original)
    if seen is None:
        return False, None
    return True, f"The canaries show this data with z = {seen.value:.1f}."
