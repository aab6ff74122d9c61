"""The comparison job: per seed, one pretraining and then every method."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from flwr.common import GetPropertiesIns, ndarrays_to_parameters

from clients.common.errors import InputError, natural_order, quoted_list
from clients.protocol.instructions import Scope
from clients.protocol.problems import LANGUAGE
from clients.protocol.run_setup import PICTURES, Setup
from fugas_app.audit.comparison_audit import ORIGINAL, SeedAudit
from fugas_app.audit.readiness import canary_notice
from fugas_app.federation.members import Federation
from fugas_app.federation.schema import agree_on_schema
from fugas_app.jobs.comparison_requests import ComparisonRequest, find_cases
from fugas_app.jobs.exact.comparison import compare_head
from fugas_app.jobs.reuse import ReusedComparison
from fugas_app.jobs.shadows import check_shadows, run_shadows
from fugas_app.report.publishing import close_tracker, method_track, publish_comparison
from fugas_app.report.results import RESULTS
from fugas_app.report.wandb_logging import Tracker, forget_sent
from fugas_app.rounds.initial_model import initial_model
from fugas_app.rounds.measuring import survey_landscape, wanted_landscapes
from fugas_app.rounds.model_check import check_clients_model, warn_of_data
from fugas_app.rounds.phases import TRAIN, Phase, method_phases
from fugas_app.rounds.recording import Recorder
from fugas_app.rounds.runner import Runner
from fugas_app.rounds.utility import goal_of
from fugas_app.settings.job import Job
from fugas_app.settings.methods import Method
from fugas_app.shadows.order import ShadowOrder
from fugas_app.store.compatibility import check_comparison, model_source
from fugas_app.store.files import write_whole
from fugas_app.store.manifest import Manifest, library_versions
from fugas_app.store.manifest_entries import SeedRecord
from fugas_app.store.phase import RELAPSE, STAGES, PhaseFolder, SeedFolder
from fugas_app.store.tensors import ModelCard, read_arrays, read_model
from strategies import EXACT, RETRAIN, UNDO
from strategies.core.contributions import Contributions, obstacle
from strategies.core.fedavg import Continue, Train
from strategies.core.layout import Layout
from strategies.core.plan import Training
from strategies.core.updates import Weights

CONTINUATIONS = 3


def compare(federation: Federation, job: Job, out: Path) -> str:
    """Run or resume the comparison in `out`, publish it, and return the closing message."""
    tracker, warn = Tracker(job.settings.wandb, out), federation.reporter.warn
    try:
        manifest = Comparison(federation, job, out).run(tracker)
        publish_comparison(out, manifest, tracker, warn, job.report)
    finally:
        close_tracker(tracker, out, warn)
    return f"Results: {out / RESULTS}" + (f"\nReport: {out / 'report.html'}" if job.report else "")


def _same_request_and_data(now: SeedRecord, then: SeedRecord) -> bool:
    counts = [[profile.count("forget") for profile in record.profiles] for record in (now, then)]
    return (
        then.listed in (None, now.listed)
        and now.same_data_as(then)
        and counts[0] == counts[1]
        and now.trigger == then.trigger
    )


class Comparison:
    """One run of `fugas compare`, which skips every phase that its folder already holds."""

    def __init__(self, federation: Federation, job: Job, out: Path) -> None:
        self.federation, self.out, self.redo = federation, out, job.redo
        self.in_process = job.in_process
        self.settings = job.settings.model_copy(
            update={"clients": federation.partitions or job.settings.clients}
        )
        self.methods, self.manifest = check_comparison(self.settings, out, job.redo)
        self.reused = ReusedComparison(Path(job.reuse), self.settings) if job.reuse else None
        if any("sums" in method.strategy.needs_records for method in self.methods):
            record = self.settings.record.model_copy(update={"sums": True})
            self.settings = self.settings.model_copy(update={"record": record})

    def _pretraining(self, folder: SeedFolder) -> Phase:
        train = self.settings.train
        rounds, every = train.rounds, train.measure_every
        return Phase(TRAIN, folder.pretraining, Train, rounds, every, TRAIN, recorded=True)

    def _start(self, record: SeedRecord, method: Method) -> PhaseFolder:
        """The phase whose model a method starts from. In a sequence, that is its own last one."""
        if not (self.settings.then and record.request > 1):
            return SeedFolder(self.out, record.seed).pretraining
        earlier = SeedFolder(self.out, record.seed, record.request - 1).method(method.label)
        return PhaseFolder(earlier / ("recovered" if self.settings.recover.rounds else "unlearned"))

    def _with_sums(self, training: Training, record: SeedRecord, method: Method) -> Training:
        """Add the sums of the model that the method starts from, if the method reads any."""
        if "sums" not in method.strategy.needs_records:
            return training
        return replace(training, sums=self._start(record, method).sums() or {})

    def _phases(self, case: ComparisonRequest, method: Method, training: Training) -> list[Phase]:
        record, settings = case.record, self.settings
        folder = SeedFolder(self.out, record.seed, record.request)
        draws = f"request-{record.request}-" if settings.then and record.request > 1 else ""
        keeps_sums = settings.then and "sums" in method.strategy.needs_records
        before = self._start(record, method) if keeps_sums else None
        own = folder.method(method.label)
        phases = list(method_phases(method, own, settings, training, draws, before))
        if method.label == RETRAIN and settings.audit.second_retrain:
            second = method.model_copy(update={"label": "second retrain"})
            phases += method_phases(
                second, folder.second_retrain, settings, training, f"second-{draws}"
            )
        return phases

    def _all_phases(self, cases: list[ComparisonRequest]) -> Iterator[Phase]:
        outline = Training([], self.settings.train.rounds)
        yield self._pretraining(SeedFolder(self.out, cases[0].record.seed))
        for case, method in product(cases, self.methods):
            yield from self._phases(case, method, outline)

    def run(self, tracker: Tracker) -> Manifest:
        """Run all that is left to do. Every seed is checked before anything is written."""
        check_shadows(self.settings, self.federation)
        found = [self._prepare_seed(seed) for seed in self.settings.seeds]
        warn_of_data(self.federation)
        if self.settings.canaries.count:
            self.federation.reporter.say(canary_notice(self.settings.canaries))
        manifest = self._record_in_manifest([case.record for _, cases in found for case in cases])
        for _, cases in found:
            if self.reused:
                retrains = any(
                    m.label == RETRAIN and RETRAIN not in self.redo for m in self.methods
                )
                self.reused.copy_into(self.out, [case.record for case in cases], retrains)
            self.federation.reporter.expect(sum(p.remaining() for p in self._all_phases(cases)))
        for setup, cases in found:
            for case in cases:
                self._run_case(manifest, setup, case, tracker)
            if EXACT in self.settings.methods:
                compare_head(self.federation, self.settings, self.out, setup, cases)
        return manifest

    def _prepare_seed(self, seed: int) -> tuple[Setup, list[ComparisonRequest]]:
        settings, federation = self.settings, self.federation
        setup = settings.setup(seed, federation.partitions)
        if self.manifest:
            setup = self.manifest.with_known_classes(setup)
        elif self.reused:
            data = setup.data.as_read_for(self.reused.manifest.form)
            setup = setup.model_copy(update={"data": data})
        federation.shake_hands(setup, Scope())
        known = self.manifest or (self.reused.manifest if self.reused else None)
        handshakes = federation.handshakes(natural_order)
        agreed = agree_on_schema(handshakes, settings, seed, known.form if known else None)
        self.manifest = manifest = self.manifest or Manifest(
            kind="comparison",
            settings=settings,
            versions=library_versions(),
            form=agreed.form,
            scaling=agreed.scaling,
            model_source=model_source(settings),
        )
        records = [*manifest.seeds, *(self.reused.manifest.seeds if self.reused else ())]
        trigger = agreed.trigger
        stored = [record.trigger for record in records if record.trigger]
        if trigger and stored:  # A comparison keeps the trigger pattern that it began with.
            trigger = trigger.model_copy(update={"spans_data": stored[0].spans_data})
        setup = setup.model_copy(update={"agreed": agreed.form, "trigger": trigger})
        cases = find_cases(federation, setup, agreed, chained=bool(settings.then))
        then = {record.request: record for record in manifest.seeds if record.seed == seed}
        pairs = [(case.record, then.get(case.record.request, case.record)) for case in cases]
        if agreed.form != manifest.form or not all(_same_request_and_data(*pair) for pair in pairs):
            raise InputError(
                f"the clients' data has changed since {self.out} was begun, or a list of samples "
                "has. Choose another --out."
            )
        if self.reused:
            self.reused.check(cases[0].record, agreed.form)
        return setup, cases

    def _record_in_manifest(self, records: list[SeedRecord]) -> Manifest:
        """Note seeds and methods in the manifest, and drop the results that are to be redone."""
        manifest, settings = self.manifest, self.settings
        assert manifest is not None
        methods = {method.label: method for method in manifest.methods}
        for method in self.methods:
            if method.edited_since(methods.get(method.label, method)):
                # For every seed, since rows from old and new code must not be averaged.
                self._drop(manifest.seeds, method.label)
                others = {str(r.seed) for r in manifest.seeds if r.seed not in settings.seeds}
                warning = f"the code of {method.label} has changed, so it runs again."
                if others:
                    warning += (
                        f" It has no rows for seed {quoted_list(others)} until you run those too."
                    )
                self.federation.reporter.warn(warning)
            elif method.label in self.redo:
                self._drop(records, method.label)
            methods[method.label] = method
        manifest.methods = list(methods.values())
        known = {(record.seed, record.request) for record in manifest.seeds}
        manifest.seeds += [r for r in records if (r.seed, r.request) not in known]
        seeds = tuple(sorted({record.seed for record in manifest.seeds}))
        labels = (*methods, *({EXACT} & {*manifest.settings.methods, *settings.methods}))
        if EXACT in self.redo:
            self._drop(records, EXACT)
        manifest.settings = settings.model_copy(update={"methods": labels, "seeds": seeds})
        manifest.save(self.out)
        return manifest

    def _drop(self, records: list[SeedRecord], label: str) -> None:
        for record in records:
            folder = SeedFolder(self.out, record.seed, record.request)
            method_folders = [folder.method(label)]
            if label == RETRAIN:
                method_folders.append(folder.second_retrain)
            for own in method_folders:
                for stage in (*reversed(STAGES), RELAPSE):
                    PhaseFolder(own / stage).discard()
        forget_sent(self.out, label)

    def _run_case(
        self, manifest: Manifest, setup: Setup, case: ComparisonRequest, tracker: Tracker
    ) -> None:
        settings, federation, record = self.settings, self.federation, case.record
        folder = SeedFolder(self.out, record.seed, record.request)
        landscapes = wanted_landscapes(manifest, record, folder)
        if (
            folder.original.done
            and not (landscapes or settings.audit.shadows)
            and not any(p.due for p in self._all_phases([case]))
        ):
            return
        if (federation.setup, federation.scope) != (setup, case.scope):
            federation.shake_hands(setup, case.scope)
        like = folder.initial if folder.initial.exists() else None
        start = initial_model(
            settings,
            manifest.form,
            record.seed,
            manifest.scaling,
            like=like,
            simulated=bool(federation.partitions),
        )
        card, initial = start[:2]
        check_clients_model(federation, start, folder.frozen, new=like is None)
        if like:
            initial = read_model(like)
        else:
            self._fetch_pictures(folder)
            card.write(folder.initial, initial)
        audit = SeedAudit(self.out, manifest, record)
        prefix = f"seed {record.seed}, "
        if record.request:
            prefix += f"request {record.request}, "

        def runner(label: str) -> Runner:
            follow = partial(tracker.follow, method_track(audit, label))
            shown = CONTINUATIONS if settings.task == LANGUAGE else 0
            return Runner(
                federation, settings, settings.recipe(), card, prefix, follow, continuations=shown
            )

        if federation.partitions and record.request <= 1 and not self.in_process:
            # Workers import torch on their first task, which must not count as a method's time.
            runner(ORIGINAL).score(ndarrays_to_parameters(initial))
        runner(ORIGINAL).run(self._pretraining(folder), initial)
        self._add_sums(runner(ORIGINAL), folder, initial)
        scoring = Phase(ORIGINAL, folder.original, Continue, 0, 0, ORIGINAL)
        runner(ORIGINAL).run(scoring, folder.pretraining.weights())
        history = read_arrays(folder.pretraining.history)[0]
        first = next(other for other in manifest.seeds if other.seed == record.seed)
        trained_on = sum(profile.count("all") for profile in first.profiles)
        kept = sum(profile.count("keep") for profile in record.profiles)
        goal = goal_of(folder.original.scores().tallies.values(), trained_on, kept)
        training = Training(
            initial, settings.train.rounds, history, settings.starts_clean, goal=goal
        )
        for method in self.methods:
            origin = self._start(record, method)
            if origin.done and not origin.summary().diverged:
                known = self._with_sums(training, record, method)
                phases, layout = self._phases(case, method, known), Layout(card.trainable)
                if phases[0].due and (cause := self._obstacle(case, method, known, layout, origin)):
                    federation.reporter.warn(f"{prefix}{method.label} has no row, since {cause}.")
                    continue
                runner(method.label).run_all(phases, origin.weights(), known)
                if not settings.audit.shadows:  # Or else its summary would lack their figures.
                    tracker.complete(method_track(audit, method.label))
        if settings.audit.shadows:
            self._run_shadows(case, card, prefix)
        else:
            tracker.complete(method_track(audit, ORIGINAL))
        for phase in landscapes:
            survey_landscape(federation, phase, settings.audit.landscape)

    def _run_shadows(self, case: ComparisonRequest, card: ModelCard, prefix: str) -> None:
        order = ShadowOrder(
            out=self.out.absolute(),
            request=case.record.request,
            shadow=0,
            settings=self.settings,
            setup=self.federation.setup,
            scope=case.scope,
            methods=tuple(self.methods),
            layers=card.layers,
            trainable=card.trainable,
            transposed=card.transposed,
        )
        run_shadows(self.federation, order, prefix)

    def _add_sums(self, runner: Runner, folder: SeedFolder, initial: Weights) -> None:
        """Pretrain once more if a method that needs the sums has been added since."""
        first, again = folder.pretraining, PhaseFolder(folder.pretraining.path.with_name("again"))
        recorder = Recorder(
            self._pretraining(folder),
            self.federation,
            self.settings,
            Layout(runner.card.trainable),
            None,
        )
        if first.summary().summed or not (
            first.summary().rounds and recorder.would_record(initial)
        ):
            return
        summary = runner.run(replace(self._pretraining(folder), folder=again), initial)
        if (sums := again.sums()) and summary.sha256 == first.summary().sha256:
            sums.copy_to(first.path)
            first.finish(first.summary().model_copy(update={"summed": summary.summed}))
        again.discard()

    @staticmethod
    def _obstacle(
        case: ComparisonRequest,
        method: Method,
        known: Training,
        layout: Layout,
        origin: PhaseFolder,
    ) -> str | None:
        """A row of `fugas-undo` must not show the method that it would give way to."""
        if method.name != UNDO:
            return None
        profiles = case.record.profiles
        record = Contributions(known.sums, layout.vector(known.initial))
        holders = [profile.client for profile in profiles if profile.forget]
        kept = {profile.client: profile.count("keep") for profile in profiles}
        return obstacle(record, layout.vector(origin.weights()), holders, kept, known.drawn)

    def _fetch_pictures(self, folder: SeedFolder) -> None:
        """A few images for the report. A client sends them only from a known public data set."""
        member = next(m for m in self.federation.members.values() if m.profile.forget)
        (answer,) = self.federation.ask([(member, GetPropertiesIns({PICTURES: True}))])
        if content := getattr(answer, "properties", {}).get(PICTURES):
            write_whole(folder.pictures, content)
