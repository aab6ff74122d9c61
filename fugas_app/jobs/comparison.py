"""The comparison job: per seed, one pretraining and then every method."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.common import GetPropertiesIns, ndarrays_to_parameters

from clients.common.errors import InputError, natural_order
from clients.protocol.instructions import Removal, Scope
from clients.protocol.setup import PICTURES
from fugas_app.audit.assessment import ORIGINAL, SeedAudit
from fugas_app.federation.members import Federation
from fugas_app.federation.schema import settle
from fugas_app.report.publishing import close_tracker, method_track, publish_comparison
from fugas_app.report.results import RESULTS
from fugas_app.report.tracking import Tracker
from fugas_app.rounds.initial import initial_model
from fugas_app.rounds.phases import TRAIN, Phase, method_phases
from fugas_app.rounds.runner import Runner
from fugas_app.settings.job import Job
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method
from fugas_app.store.agreement import check_comparison
from fugas_app.store.entries import SeedRecord
from fugas_app.store.files import write_whole
from fugas_app.store.manifest import Manifest, library_versions
from fugas_app.store.phase import SeedFolder
from fugas_app.store.tensors import read_arrays, read_model
from strategies import RETRAIN
from strategies.core.fedavg import Train
from strategies.core.plan import Training


def compare(federation: Federation, job: Job, out: Path) -> str:
    tracker, warn = Tracker(job.settings.wandb, out), federation.reporter.warn
    try:
        manifest = Comparison(federation, job.settings, out).run(tracker)
        publish_comparison(out, manifest, tracker, warn, job.report)
    finally:
        close_tracker(tracker, out, warn)
    return f"Results: {out / RESULTS}" + (f"\nReport: {out / 'report.html'}" if job.report else "")


class Comparison:
    def __init__(self, federation: Federation, settings: Settings, out: Path) -> None:
        self.federation, self.out = federation, out
        self.settings = settings.model_copy(
            update={"clients": federation.partitions or settings.clients}
        )
        self.methods, self.manifest = check_comparison(self.settings, out)

    def _pretraining(self, folder: SeedFolder) -> Phase:
        train = self.settings.train
        rounds, every = train.rounds, train.measure_every
        return Phase(TRAIN, folder.original, Train, rounds, every, TRAIN, recorded=True)

    def _phases(self, folder: SeedFolder, method: Method, training: Training) -> list[Phase]:
        phases = list(method_phases(method, folder.method(method.label), self.settings, training))
        if method.label == RETRAIN and self.settings.audit.second_retrain:
            second = method.model_copy(update={"label": "second retrain"})
            phases += method_phases(
                second, folder.second_retrain, self.settings, training, "second-"
            )
        return phases

    def _remaining(self, seed: int) -> tuple[int, bool]:
        """The rounds left for a seed, and whether any of its phases is unfinished."""
        folder, outline = SeedFolder(self.out, seed), Training([], self.settings.train.rounds)
        phases = [self._pretraining(folder)]
        phases += [p for method in self.methods for p in self._phases(folder, method, outline)]
        return sum(phase.remaining() for phase in phases), any(phase.due for phase in phases)

    def run(self, tracker: Tracker) -> Manifest:
        work = {seed: self._remaining(seed) for seed in self.settings.seeds}
        self.federation.reporter.expect(sum(rounds for rounds, _ in work.values()))
        for seed, (_, unfinished) in work.items():
            if unfinished:
                self._run_seed(seed, tracker)
        assert self.manifest is not None
        return self.manifest

    def _convene(self, seed: int) -> tuple[Manifest, SeedRecord]:
        """Shake hands, and enter the seed and the methods in the manifest."""
        settings, federation = self.settings, self.federation
        setup = settings.setup(seed, federation.partitions)
        federation.convene(setup, Scope(request=Removal(clients=settings.forget)))
        terms = settle(federation.greetings(natural_order), settings, comparing=True)
        form, trigger = terms.form, terms.trigger
        stored = [r.trigger for r in self.manifest.seeds if r.trigger] if self.manifest else []
        if trigger and stored:  # A comparison keeps the checker that it began with.
            trigger = trigger.model_copy(update={"spans_data": stored[0].spans_data})
        federation.setup = setup.model_copy(update={"agreed": form, "trigger": trigger})
        record = SeedRecord(seed=seed, profiles=terms.profiles, trigger=trigger)
        manifest = self.manifest or Manifest(
            kind="comparison",
            settings=settings,
            versions=library_versions(),
            form=form,
            scaling=terms.scaling,
        )
        if form != manifest.form or any(r.seed == seed and r != record for r in manifest.seeds):
            raise InputError(
                f"the clients' data has changed since {self.out} was begun. Choose another --out."
            )
        labels = {method.label for method in manifest.methods}
        manifest.methods += [method for method in self.methods if method.label not in labels]
        manifest.seeds += [] if record in manifest.seeds else [record]
        seeds = tuple(sorted({*settings.seeds, *(r.seed for r in manifest.seeds)}))
        everything = {"methods": tuple(m.label for m in manifest.methods), "seeds": seeds}
        manifest.settings = settings.model_copy(update=everything)
        return manifest, record

    def _run_seed(self, seed: int, tracker: Tracker) -> None:
        manifest, record = self._convene(seed)
        folder = SeedFolder(self.out, seed)
        card, initial = initial_model(self.settings, manifest.form, seed, manifest.scaling)
        self.manifest = manifest
        manifest.save(self.out)
        if folder.initial.exists():
            initial = read_model(folder.initial)
        else:
            self._fetch_pictures(folder)
            card.write(folder.initial, initial)
        audit = SeedAudit(self.out, manifest, record)

        def runner(label: str) -> Runner:
            follow = partial(tracker.follow, method_track(audit, label))
            settings, recipe = self.settings, self.settings.recipe()
            return Runner(self.federation, settings, recipe, card, f"seed {seed}, ", follow)

        if self.federation.partitions:
            # Workers import torch on their first task, which must not count as a method's time.
            runner(ORIGINAL).score(ndarrays_to_parameters(initial))
        runner(ORIGINAL).run(self._pretraining(folder), initial)
        original = folder.original.weights()
        history = read_arrays(folder.original.history)[0]
        training = Training(initial, self.settings.train.rounds, history, not self.settings.weights)
        training = replace(training, sums=folder.original.sums() or {})
        for method in self.methods:
            runner(method.label).run_all(self._phases(folder, method, training), original, training)
            tracker.complete(method_track(audit, method.label))
        tracker.complete(method_track(audit, ORIGINAL))

    def _fetch_pictures(self, folder: SeedFolder) -> None:
        """A few images for the report. A client sends them only from a known public data set."""
        member = self.federation.members[self.settings.forget[0]]
        (answer,) = self.federation.ask([(member, GetPropertiesIns({PICTURES: True}))])
        if content := getattr(answer, "properties", {}).get(PICTURES):
            write_whole(folder.pictures, content)
