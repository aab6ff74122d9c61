"""Audit a request of a user's app, with its evaluate handler and, if it has one, its audit hook."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Message, RecordDict

from clients.common.errors import cause_of, quoted, quoted_list
from clients.protocol.instructions import Tally, Trace
from clients.protocol.own_app import AUDIT, AUDIT_ACTION, AuditReply
from clients.protocol.problems import LOSS, NO_CLASS
from fugas_app.audit import probes
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.findings import Finding, finding
from fugas_app.audit.probes.behaviour import PREFIX
from fugas_app.audit.verdict import Verdict, judge, planted_trace
from fugas_app.forgettable.app_metrics import accuracy_in, loss_in, loss_name, numbers_in, reported
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays, as_record
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.older_api import OlderStrategy
from fugas_app.forgettable.strategy_reset import read_packed, write_packed
from fugas_app.forgettable.strategy_state import attributes, changed_for_now
from fugas_app.store.phase import PhaseFolder, Row, Scores

SITE_SCORES = "site-scores.safetensors"
LOSS_RISE = 0.1
"""A loss counts as damaged only once it has risen by this share of itself."""
_UNLIKE = "The leaving sites differ in whether they have the tracer and canaries."
_SERVER = ""
"""Stands for the server's `evaluate_fn` among the sites. No site has this id."""

_NOMINAL_SAMPLES = 1000
"""Taken as the number of held-out samples where none is reported."""

Metrics = tuple[dict[str, float], float]
"""Numbers by name, and their weight."""


@dataclass(frozen=True)
class Reading:
    """What was measured of one model."""

    metrics: Mapping[str, Metrics]
    """By remaining site: what its evaluate handler reported."""
    audits: Mapping[str, AuditReply] = field(default_factory=dict)
    """By leaving site: what its audit hook found."""

    @property
    def evidence(self) -> Evidence:
        """The leaving sites' traces, in the form that the probes judge."""
        tallies = {s: Tally(trace=a.trace, canaries=a.canaries) for s, a in self.audits.items()}
        return Evidence(Scores(tallies))

    def means(self, other: "Reading") -> dict[str, float]:
        """The metrics over the sites that answered for both models, then the server's."""
        sites = [self.metrics[site] for site in self.metrics if site and site in other.metrics]
        means = {}
        for name in dict.fromkeys(name for numbers, _ in sites for name in numbers):
            values, weights = np.array([(n[name], w) for n, w in sites if name in n]).T
            means[name] = float(np.average(values, weights=weights))
        server = self.metrics.get(_SERVER, ({}, 0))[0]
        return means | {f"server_{name}": value for name, value in server.items()}


def evaluated(
    run: AppRun, arguments: StartArguments, arrays: Arrays, is_first: bool = False
) -> dict[str, Metrics]:
    """Ask the remaining sites' evaluate handlers, and the server's function, about a model.

    All sites are asked, also where the training asked few of them, or none.
    """
    record, number, found = as_record(arrays), run.last_round(), {}
    if any(site.evaluates for site in run.grid.sites.values()):
        everyone = {n: 1.0 for n in attributes(run.strategy) if n.endswith("fraction_evaluate")}
        config = copy.deepcopy(arguments.evaluate_config)
        with run.choosing_sites(), changed_for_now(run.strategy, everyone):
            messages = list(run.strategy.configure_evaluate(number, record, config, run.grid))
        able = {node for node, site in run.grid.sites.items() if site.evaluates}
        replies = run.grid.send_and_receive(m for m in messages if m.metadata.dst_node_id in able)
        found = {
            run.grid.site_of(r): reported(r, run.weight_key) for r in replies if r.has_content()
        }
    # The older API's `evaluate` often saves the best model so far, which would be the old one.
    if arguments.evaluate_fn and not (found and isinstance(run.strategy, OlderStrategy)):
        found[_SERVER] = numbers_in(arguments.evaluate_fn(0 if is_first else number, record)), 1
    return dict(sorted(found.items()))


def keep_scores(folder: PhaseFolder, found: Mapping[str, Metrics]) -> None:
    """Store the sites' scores of a model that cannot be scored again once their state is gone."""
    write_packed(folder.path / SITE_SCORES, dict(found))


class AppAudit:
    """Reads models at the sites, and judges them against the model from before the request."""

    def __init__(self, run: AppRun, arguments: StartArguments, leaving: Collection[str]) -> None:
        self._run, self._arguments, self._leaving = run, arguments, leaving
        file = run.out / str(run.manifest.current) / SITE_SCORES
        kept = read_packed(file) if file.exists() else {}
        self._had_state = bool(kept) or any(found.has_state for found in run.grid.sites.values())
        self.before = self.read(run.current(), evaluate=not kept)
        if kept:
            barred = run.barred()
            self.before = Reading({s: kept[s] for s in kept if s not in barred}, self.before.audits)

    def lacked_state(self) -> bool:
        """After a round: whether the old model was scored without state that the sites do keep."""
        return not self._had_state and self._run.grid.keeps_state()

    def _audited(self, arrays: Arrays) -> dict[str, AuditReply]:
        grid, record = self._run.grid, as_record(arrays)
        questions = [
            Message(RecordDict({"arrays": record}), node, f"evaluate.{AUDIT_ACTION}")
            for node, site in grid.connected().items()
            if site in self._leaving and grid.sites[node].has_audit_hook
        ]
        found = {}
        for reply in grid.exchange(questions):
            if reply.has_content():
                answer = AuditReply.model_validate_json(str(reply.content[AUDIT]["json"]))
            elif AUDIT_ACTION in (cause := cause_of(reply.error.reason)):
                continue  # The hook is that of another app in the same process.
            else:
                answer = AuditReply(trace=Trace(problem=f"its audit hook failed ({cause})"))
            found[grid.site_of(reply)] = answer
        return dict(sorted(found.items()))

    def read(self, arrays: Arrays, evaluate: bool = True) -> Reading:
        """Measure a model."""
        metrics = evaluated(self._run, self._arguments, arrays) if evaluate else {}
        return Reading(metrics, self._audited(arrays))

    def tallies(self, reading: Reading) -> dict[str, Tally]:
        """Each site's accuracy or loss as our own clients would count it; or else the server's."""
        found, means = {}, self.before.means(self.before)
        earlier = {name.removeprefix("server_"): value for name, value in means.items()}
        for site, (metrics, weight) in reading.metrics.items():
            loss, count = loss_in(metrics), round(weight)
            count = count if count > 1 else _NOMINAL_SAMPLES
            accuracy = accuracy_in(metrics, metrics | earlier)
            if accuracy is not None and math.isfinite(accuracy):
                found[site] = Tally(keep={NO_CLASS: (round(accuracy * count), count)})
            elif math.isfinite(loss) and loss:  # The older API demands a loss, so apps give 0.
                found[site] = Tally(means={LOSS: (loss, count)})
        return {site: tally for site, tally in found.items() if site or len(found) == 1}

    def planted_trace(self, after: Reading) -> Verdict | None:
        """Return `not-forgotten` if a leaving site's trace is clearly in the model."""
        return planted_trace(after.evidence, Baselines(self.before.evidence))

    def harm(self, after: Reading, most_drop: float) -> str | None:
        """Say why, if the model serves the remaining sites too much worse than before."""
        then, now = self.before.means(after), after.means(self.before)
        if self.before.metrics and not after.metrics:
            return "No site could evaluate the new model."
        for name in (name for name in now if math.isfinite(then.get(name, math.nan))):
            if not math.isfinite(now[name]):
                return f"Its {quoted(name)} is {now[name]}."
        old, new = accuracy_in(then, now), accuracy_in(now, then)
        if old is not None and new is not None:
            fell = new < old - most_drop
            return f"Accuracy is {new:.2f} where {old:.2f} is expected." if fell else None
        loss = loss_name({name: value for name, value in now.items() if name in then})
        was, is_now = loss_in(then, loss), loss_in(now, loss)
        if loss is None or not is_now - was > LOSS_RISE * abs(was):
            return None
        # A loss has no natural scale, so it is set against all that the training gained.
        first = evaluated(self._run, self._arguments, self._run.initial(), is_first=True)
        untrained = Reading(first).means(after)
        if is_now - was <= most_drop * (loss_in(untrained, loss) - was):
            return None
        return f"Its {quoted(loss)} went from {then[loss]:.3g} to {now[loss]:.3g}."

    def _unread(self, reading: Reading) -> str | None:
        connected = {found.site: found for found in self._run.grid.sites.values()}
        if not (silent := set(self._leaving) - (reading.audits.keys() & self.before.audits.keys())):
            return None
        cause = "has no audit hook, or that did not answer"
        if not silent <= connected.keys():
            cause = "is not connected"
        return f"Site {quoted_list(silent)} {cause}, so forgetting itself was not measured."

    def verdict(self, reading: Reading, relapsed: Reading | None = None) -> Verdict:
        """Judge whether a model still shows the leaving sites' data."""
        later = relapsed.evidence if relapsed else None
        verdict = judge(reading.evidence, Baselines(self.before.evidence), 1, later)
        if verdict.word in ("forgotten", "inconclusive") and (unread := self._unread(reading)):
            return Verdict("inconclusive", unread)
        # One site's trace must not vouch for a site that planted only the other kind.
        kinds = [(bool(a.trace), bool(a.canaries)) for a in self.before.audits.values()]
        if verdict.word == "forgotten" and len(set(kinds)) > 1:
            return Verdict("inconclusive", _UNLIKE)
        late = set(self._leaving) & set(self._run.record.trained_without_hook)
        if verdict.word == "forgotten" and late:
            return Verdict(
                "inconclusive",
                f"The trace is gone. But site {quoted_list(late)} had trained before it had an "
                "audit hook, and the trace may not speak for those rounds.",
            )
        return verdict

    def figures(self, reading: Reading, other: Reading, relapsed: Reading | None = None) -> Row:
        """A model's row of the receipt, with metrics that compare with those of `other`."""
        later = relapsed.evidence if relapsed else None
        row: Row = dict(probes.figures(reading.evidence, self.before.evidence, later))
        means = reading.means(other)
        if (accuracy := accuracy_in(means, other.means(reading))) is not None:
            row["accuracy"] = accuracy
        audits = reading.audits.values()
        losses = [(a.loss, a.trace.samples) for a in audits if a.trace and a.loss is not None]
        if losses:
            values, weights = np.array(losses).T
            means["loss_on_forgotten_data"] = float(np.average(values, weights=weights))
        return row | {PREFIX + name: value for name, value in means.items()}

    def blind_spots(self, after: Reading) -> Iterator[Finding]:
        """Yield what the audit could not see."""
        if self._unread(after):
            yield finding("not-measured")
        if any(audit.canaries for audit in after.audits.values()):
            yield finding("canaries")
        for reason in probes.caveats(Baselines(self.before.evidence)):
            yield finding("weak-test", reason=reason)
