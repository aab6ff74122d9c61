"""Every kind of evidence, and what they say together."""

from collections.abc import Iterable, Iterator

from clients.protocol.instructions import Tally
from fugas_app.audit import measures
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.probes.base import Check, Figures
from fugas_app.audit.probes.behaviour import Backdoor, Classes, OwnMetrics
from fugas_app.audit.probes.canaries import Canaries, canary_forecast
from fugas_app.audit.probes.losses import Losses
from fugas_app.audit.probes.membership import Membership, OutputSimilarity
from fugas_app.audit.probes.shadows import Shadows
from fugas_app.audit.probes.tracer import Tracer, forecast

PROBES = (
    *(Tracer(), Backdoor(), Classes(), Membership()),
    *(OutputSimilarity(), OwnMetrics(), Canaries(), Losses(), Shadows()),
)
COLUMNS = tuple(column for probe in PROBES for column in probe.columns)


def _known(*groups: Figures) -> dict[str, float]:
    return {name: value for group in groups for name, value in group.items() if value is not None}


def headline(tallies: Iterable[Tally]) -> dict[str, float]:
    """Compute the figures that are followed round by round, from the clients' counts alone."""
    listed = list(tallies)
    return measures.utility(listed) | _known(*(probe.by_round(listed) for probe in PROBES))


def figures(model: Evidence, original: Evidence, relapsed: Evidence | None) -> dict[str, float]:
    """Compute every probe's figures for one model. A figure that does not apply is left out."""
    tallies = model.scores.tallies.values()
    found = measures.utility(tallies) | measures.client_spread(tallies)
    found |= _known(*(probe.figures(model, original) for probe in PROBES))
    later = figures(relapsed, original, None) if relapsed else {}
    return found | {
        c: value for name, value in later.items() if (c := f"relapse_{name}") in COLUMNS
    }


def checks(model: Evidence, baselines: Baselines) -> list[Check]:
    """Gather every probe's checks of one model, the most direct first."""
    found = (check for probe in PROBES for check in probe.checks(model, baselines))
    return sorted(found, key=lambda check: check.rank)


def doubts(model: Evidence, baselines: Baselines) -> list[str]:
    """Gather the probes' reasons why the model cannot be called forgotten."""
    found = [probe.objection(model, baselines) for probe in PROBES]
    if not any(probe.vouches(model, baselines) for probe in PROBES):
        found += [probe.doubt(model, baselines) for probe in PROBES]
    return [reason for reason in found if reason]


def forecasts(baselines: Baselines) -> Iterator[str]:
    """Say what the audit of a request will be able to show, before anything is unlearned."""
    able, sentence = canary_forecast(baselines)
    yield from forecast(baselines, alone=not able)
    if sentence:
        yield sentence


def caveats(baselines: Baselines) -> Iterator[str]:
    """Gather the probes' sentences on what keeps them from seeing the data in the original."""
    for probe in PROBES:
        yield from probe.caveats(baselines)
