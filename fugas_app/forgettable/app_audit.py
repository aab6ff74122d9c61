"""Audit a request of a user's app, with its evaluate handler and, if it has one, its audit hook."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Message, RecordDict

from clients.common.errors import cause_of, quoted, quoted_list
from clients.protocol.instructions import Tally, Trace
from clients.protocol.own_app import AUDIT, AUDIT_ACTION, AuditReply, json_in
from clients.protocol.problems import LOSS, NO_CLASS
from fugas_app.audit import probes
from fugas_app.audit.evidence import Baselines, Evidence
from fugas_app.audit.findings import Finding, finding
from fugas_app.audit.probes.behaviour import PREFIX
from fugas_app.audit.verdict import Verdict, judge, planted_trace
from fugas_app.forgettable.app_metrics import accuracy_in, loss_name, numbers_in, reported
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays, as_record
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.strategy_state import attributes, changed_for_now
from fugas_app.store.manifest_entries import DAMAGED
from fugas_app.store.phase import Row, Scores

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


class AppAudit:
    """Reads models at the sites, and judges them against the model from before the request."""

    def __init__(self, run: AppRun, arguments: StartArguments, leaving: Collection[str]) -> None:
        self._run, self._arguments = run, arguments
        self._leaving, self._round = leaving, run.last_round()
        self.before = self.read(run.current())

    def evaluated(self, arrays: Arrays) -> dict[str, Metrics]:
        """Ask the remaining sites' evaluate handlers, and the server's function, about a model."""
        run, record = self._run, as_record(arrays)
        fractions = attributes(run.strategy).items()
        everyone = {
            name: 1.0 for name, on in fractions if name.endswith("fraction_evaluate") and on
        }
        config = copy.deepcopy(self._arguments.evaluate_config)
        with run.choosing_sites(), changed_for_now(run.strategy, everyone):
            messages = list(run.strategy.configure_evaluate(self._round, record, config, run.grid))
        replies = run.grid.send_and_receive(messages, timeout=self._arguments.timeout)
        found = {
            run.grid.site_of(r): reported(r, run.weight_key) for r in replies if r.has_content()
        }
        if evaluate := self._arguments.evaluate_fn:
            found[_SERVER] = numbers_in(evaluate(self._round, record)), 1
        return dict(sorted(found.items()))

    def _audited(self, arrays: Arrays) -> dict[str, AuditReply]:
        grid, record = self._run.grid, as_record(arrays)
        questions = [
            Message(RecordDict({"arrays": record}), node, f"evaluate.{AUDIT_ACTION}")
            for node, site in grid.connected().items()
            if site in self._leaving and grid.sites[node].has_audit_hook
        ]
        found = {}
        timeout = self._arguments.timeout
        for reply in grid.whole.send_and_receive(questions, timeout=timeout) if questions else ():
            if reply.has_content():
                answer = AuditReply.model_validate_json(json_in(reply.content, AUDIT))
            elif AUDIT_ACTION in (cause := cause_of(reply.error.reason)):
                continue  # The hook is that of another app in the same process.
            else:
                answer = AuditReply(trace=Trace(problem=f"its audit hook failed ({cause})"))
            found[grid.site_of(reply)] = answer
        return dict(sorted(found.items()))

    def read(self, arrays: Arrays, evaluate: bool = True) -> Reading:
        """Measure a model."""
        return Reading(self.evaluated(arrays) if evaluate else {}, self._audited(arrays))

    def tallies(self, reading: Reading) -> dict[str, Tally]:
        """Each site's accuracy or loss as our own clients would count it; or else the server's."""
        found, means = {}, self.before.means(self.before)
        earlier = {name.removeprefix("server_"): value for name, value in means.items()}
        for site, (metrics, weight) in reading.metrics.items():
            loss, count = metrics.get(loss_name(metrics) or "", math.nan), round(weight)
            count = count if count > 1 else _NOMINAL_SAMPLES
            accuracy = accuracy_in(metrics, metrics | earlier)
            if accuracy is not None and math.isfinite(accuracy):
                found[site] = Tally(keep={NO_CLASS: (round(accuracy * count), count)})
            elif math.isfinite(loss):
                found[site] = Tally(means={LOSS: (loss, count)})
        return {site: tally for site, tally in found.items() if site or len(found) == 1}

    def harm(self, after: Reading, most_drop: float) -> Verdict | None:
        """Return `damaged` if the model serves the remaining sites too much worse than before."""
        return Verdict(DAMAGED, reason) if (reason := self._harm(after, most_drop)) else None

    def planted_trace(self, after: Reading) -> Verdict | None:
        """Return `not-forgotten` if a leaving site's trace is clearly in the model."""
        return planted_trace(after.evidence, Baselines(self.before.evidence))

    def _harm(self, after: Reading, most_drop: float) -> str | None:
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
        if loss is None or not (rise := now[loss] - then[loss]) > LOSS_RISE * abs(then[loss]):
            return None
        # A loss has no natural scale, so it is set against all that the training gained.
        untrained = Reading(self.evaluated(self._run.initial())).means(after).get(loss, math.nan)
        if rise <= most_drop * (untrained - then[loss]):
            return None
        return f"Its {quoted(loss)} rose from {then[loss]:.3g} to {now[loss]:.3g}."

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
        app = self._run.manifest.app
        late = app and set(self._leaving) & set(app.trained_without_hook)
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
