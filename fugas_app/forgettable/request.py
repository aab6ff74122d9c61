"""Honour a request on a user's app: undo if the record allows it, or else retrain."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic, sleep

import numpy as np

from clients.common.errors import quoted_list
from fugas_app.audit.caveats import ON_SUBTRACTION
from fugas_app.audit.comparison_audit import ORIGINAL, cost
from fugas_app.audit.receipt_file import Outcome, write_receipt
from fugas_app.audit.receipt_text import Receipt
from fugas_app.audit.verdict import Verdict
from fugas_app.errors import RunError
from fugas_app.forgettable.app_audit import AppAudit, Reading
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays
from fugas_app.forgettable.hooked_start import EvaluateFn, StartArguments
from fugas_app.forgettable.recorded_phase import RecordedPhase
from fugas_app.forgettable.retraining import retrain
from fugas_app.forgettable.training import stored_configs
from fugas_app.forgettable.undoing import Undoing
from fugas_app.settings.methods import Method
from fugas_app.store.attempts import STILL_SEEN, still_seen
from fugas_app.store.inbox import InboxRequest, read_inbox
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import STAGES, PhaseFolder
from fugas_app.store.recovery import commit
from strategies import DEFAULT_METHOD, RETRAIN


@dataclass(frozen=True)
class RequestOptions:
    """The keywords of `Forgettable.forget` that shape the request."""

    method: str | None
    max_accuracy_drop: float
    wait: float
    timeout: float
    evaluate_fn: EvaluateFn | None
    more: dict[str, object]


@dataclass(frozen=True)
class Attempt:
    """A new model, and what the audit made of it."""

    phase: RecordedPhase
    reading: Reading
    verdict: Verdict
    relapsed: Reading | None = None


def has_work(run: AppRun, asked: InboxRequest, method: str | None) -> bool:
    """Whether the sites are yet to be forgotten, or Retrain could improve on how they were."""
    manifest = run.manifest
    if asked.removal - manifest.forgotten():
        return True
    done = [request for request in manifest.ledger if request.status == "done"]
    since = [request.number for request in done if request.removal.overlaps(asked.removal)]
    if any(request.started_over and request.number >= max(since, default=0) for request in done):
        return False
    seen = any(asked.removal.overlaps(request.removal) for request in still_seen(run.out, manifest))
    return method == RETRAIN or (method is None and seen)


class AppRequest:
    """One request, from its entry in the ledger to its receipt."""

    def __init__(self, run: AppRun, asked: InboxRequest, options: RequestOptions) -> None:
        self._run, self._asked, self._options = run, asked, options
        last = run.manifest.trainings[-1]
        self._trained = rounds_trained(run.out, run.manifest)
        last_round = self._trained - (0 if last.goes_on else last.rounds_before)
        configs = stored_configs(run.out, last)
        self._arguments = StartArguments(
            options.timeout,
            configs["train"],
            configs["evaluate"],
            options.evaluate_fn,
            options.more,
        )
        self._absent, self._has_repaired = self._await_sites(), False
        self._undoing = Undoing(run, self._arguments, asked.removal.clients, last_round)
        run.reset_strategy()
        self._audit = AppAudit(run, self._arguments, asked.removal.clients, last_round)

    def _await_sites(self) -> set[str]:
        """Wait for the sites that stay, and return those that did not come."""
        run, deadline = self._run, monotonic() + self._options.wait
        staying = {site for site, record in run.manifest.clients.items() if record.classes}
        staying -= set(run.barred())
        while (absent := staying - set(run.grid.connected().values())) and monotonic() < deadline:
            sleep(0.3)
        if not run.grid.get_node_ids():
            raise RunError(f"no remaining site connected within {self._options.wait:g} s.")
        return absent

    def _why_retrain(self) -> str | None:
        """Say why the sums are not to be taken back, or return None if they are."""
        if not self._asked.removal - self._run.manifest.forgotten():
            return "An earlier attempt had not been certain"
        if obstacle := self._undoing.obstacle():
            return obstacle
        is_short = self._trained <= self._undoing.rounds and not self._undoing.is_needless
        return "The training was no longer than a repair" if is_short else None

    def _enter(self, name: str, reason: str | None = None) -> LedgerRequest:
        """The ledger's entry for this request: the interrupted one, or a new one."""
        manifest, asked = self._run.manifest, self._asked
        request = self._pending()
        if request is None:
            for earlier in (earlier for earlier in manifest.ledger if earlier.status == "pending"):
                earlier.status = "abandoned"
            request = LedgerRequest(
                number=len(manifest.ledger) + 1,
                folder=f"request-{len(manifest.ledger) + 1}",
                target=asked.target,
                removal=asked.removal,
                method=Method(label=name, name=name, options={}),
                schedule={"audit.max-accuracy-drop": self._options.max_accuracy_drop},
                before=str(manifest.current),
                trainings=len(manifest.trainings),
                requested_at=asked.made_at,
                holders=asked.removal.clients,
            )
            manifest.ledger.append(request)
        if request.method.name != name:
            self._folder(request).discard()
        request.method, request.method_reason = Method(label=name, name=name, options={}), reason
        request.started_over = name == RETRAIN
        request.notice, request.reference = asked.name, asked.reference
        manifest.save(self._run.out)
        return request

    def _pending(self) -> LedgerRequest | None:
        manifest = self._run.manifest
        mine = ("pending", self._asked.removal, manifest.current)
        return next(
            (r for r in manifest.ledger[-1:] if (r.status, r.removal, r.before) == mine), None
        )

    def _folder(self, request: LedgerRequest) -> PhaseFolder:
        return PhaseFolder(self._run.out / request.folder / STAGES[0])

    def _is_finite(self, phase: RecordedPhase) -> bool:
        then = self._run.current()
        finite = (name for name, array in then.items() if np.isfinite(array).all())
        return all(np.isfinite(phase.arrays.get(name, 0)).all() for name in finite)

    def _undo(self, request: LedgerRequest) -> Attempt:
        audit, most_drop = self._audit, self._options.max_accuracy_drop

        def is_harmed(arrays: Arrays) -> bool:
            return bool(audit.harm(Reading(audit.evaluated(arrays)), most_drop))

        self._has_repaired = True
        phase = self._undoing.run(self._folder(request), is_harmed)
        if not self._is_finite(phase):
            return Attempt(phase, Reading({}), Verdict("damaged", "It diverged."))
        reading = audit.read(phase.arrays)
        if harm := audit.harm(reading, most_drop):
            return Attempt(phase, reading, Verdict("damaged", harm))
        relapsed = None
        if audit.verdict(reading).word == "forgotten":
            relapsed = audit.read(self._undoing.trained_on(phase.arrays), evaluate=False)
        verdict = self._unless_traced_late(audit.verdict(reading, relapsed))
        return Attempt(phase, reading, verdict, relapsed)

    def _unless_traced_late(self, verdict: Verdict) -> Verdict:
        """A trace vouches only for the rounds that had it."""
        app = self._run.manifest.app
        assert app is not None
        late = [site for site in self._asked.removal.clients if site in app.trained_without_hook]
        if verdict.word != "forgotten" or not late:
            return verdict
        return Verdict(
            "inconclusive",
            f"The trace is gone. But site {quoted_list(late)} had trained before it had an audit "
            "hook, and the trace may not speak for those rounds.",
        )

    def _retrain(self, request: LedgerRequest) -> Attempt:
        folder = self._folder(request)
        if folder.done:  # It was killed during the audit.
            phase = RecordedPhase.finished(self._run, folder)
        else:
            phase = retrain(self._run, self._arguments, folder)
            name = type(self._run.strategy).__name__
            phase.finish([f"The model was trained anew with {name}, for {len(phase.rows)} rounds."])
        if not self._is_finite(phase):
            return Attempt(phase, Reading({}), Verdict("damaged", "It diverged."))
        reading = self._audit.read(phase.arrays)
        return Attempt(phase, reading, self._audit.verdict(reading))

    def _attempt(self) -> tuple[LedgerRequest, Attempt]:
        method, pending = self._options.method, self._pending()
        if method == DEFAULT_METHOD and (obstacle := self._undoing.obstacle()):
            raise RunError(f"{method} cannot be used. {obstacle}. Leave the method out to retrain.")
        reason = None
        if method is None and pending and pending.started_over:
            method, reason = RETRAIN, pending.method_reason
        elif method is None and (cause := self._why_retrain()):
            method, reason = RETRAIN, f"{cause}, so the model was retrained."
        if method != RETRAIN:
            attempt = self._undo(request := self._enter(DEFAULT_METHOD))
            if method or attempt.verdict.word not in ("damaged", *STILL_SEEN):
                return request, attempt
            reason = (
                f"{DEFAULT_METHOD} was tried first, for {len(attempt.phase.rows)} rounds, and "
                f"ended {attempt.verdict.word}. {attempt.verdict.reason} So it was retrained."
            )
        if reason:
            self._run.reporter.say(reason)
        request = self._enter(RETRAIN, reason)
        return request, self._retrain(request)

    def _limits(self, request: LedgerRequest, attempt: Attempt) -> Iterator[str]:
        run, phase = self._run, attempt.phase
        yield from self._audit.limits(attempt.reading)
        missed = {site for row in phase.rows for site in row.get("missing", ())}
        if away := missed | self._absent if phase.rows else ():
            yield f"Site {quoted_list(away)} missed rounds, so the model may serve it less well."
        if request.started_over:
            if harm := self._audit.harm(attempt.reading, self._options.max_accuracy_drop):
                yield f"The retrained model serves the remaining sites less well. {harm}"
            if self._has_repaired and (names := run.uncleared()):
                yield (
                    f"The strategy's {quoted_list(names)} could not be cleared before the "
                    "retraining, and may have kept something of the repair that was tried first."
                )
        elif others := run.current().keys() - run.summed.shapes.keys():
            yield (
                f"The arrays {quoted_list(others, 3)} have no sums, being statistics or whole "
                "numbers. Only the rounds of repair have changed them."
            )
        if not request.started_over:
            yield ON_SUBTRACTION
        yield (
            "Whatever the arrays first given to start had learnt of the data remains, and so does "
            "anything that the app keeps outside those arrays, such as the sites' own state."
        )
        yield run.repartitioned() or (
            "Sites are known by id alone. The same data under another id would go unnoticed."
        )

    def honour(self) -> Receipt:
        """Unlearn the sites, audit the new model, and issue the receipt."""
        run, audit = self._run, self._audit
        request, attempt = self._attempt()
        after, summary = attempt.reading, attempt.phase.folder.summary()
        rows = [
            {"stage": ORIGINAL} | audit.figures(audit.before, after),
            {"stage": STAGES[0]} | audit.figures(after, audit.before, attempt.relapsed),
        ]
        rows[1] |= cost([summary])
        for row, verdict in zip(rows, (audit.verdict(audit.before), attempt.verdict), strict=True):
            row |= {"verdict": verdict.word, "reason": verdict.reason}
        records = (run.manifest.clients[site] for site in request.removal.clients)
        outcome = Outcome(
            stages={STAGES[0]: attempt.phase.folder},
            rows=rows,
            account=list(filter(None, [request.method_reason, *summary.account])),
            limits=list(self._limits(request, attempt)),
            samples=sum(sum(record.classes.values()) for record in records),
        )
        if request.started_over and attempt.verdict.word != "damaged":
            run.note_retraining()
        run.manifest.inbox = read_inbox(run.out)
        receipt = write_receipt(run.out, run.manifest, request, outcome)
        commit(run.out, run.manifest)
        run.reset_strategy()
        return receipt
