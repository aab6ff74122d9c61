"""Run one shadow: its pretraining, and then each method from that."""

from dataclasses import replace

from flwr.common import Parameters, ndarrays_to_parameters

from clients.protocol.instructions import derive_seed
from clients.protocol.recipe import SPECTRAL
from fugas_app.events import Relay
from fugas_app.rounds.loop import Played, play
from fugas_app.rounds.phases import TRAIN, Phase, method_phases
from fugas_app.rounds.utility import goal_of
from fugas_app.settings.methods import Method
from fugas_app.shadows.order import SHADOWED_STAGES, ShadowOrder
from fugas_app.shadows.sites import ShadowSites
from fugas_app.store import shadows
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_model
from strategies.core.base import UnlearningStrategy
from strategies.core.contributions import Sum
from strategies.core.errors import DivergedError
from strategies.core.fedavg import Train
from strategies.core.plan import Plan, Training
from strategies.core.replies import views


class Shadow:
    """A copy of a comparison that differs in who is present, and in the order of the batches."""

    def __init__(self, order: ShadowOrder) -> None:
        self._order, self._settings = order, order.settings
        self._sites = ShadowSites(order.setup, order.scope, order.shadow)
        self._initial = read_model(order.folder.initial)
        self._plan = Plan(
            recipe=order.settings.recipe(),
            seed=derive_seed(order.setup.seed, "shadow", order.shadow),
            trainable=order.trainable,
            layers=order.layers,
            transposed=order.transposed,
        )

    def _play(self, strategy: UnlearningStrategy, phase: Phase) -> Played:
        return play(
            strategy, self._sites, replace(phase, checkpointed=False), Relay(lambda _: None)
        )

    def _score(self, phase: PhaseFolder, parameters: Parameters) -> None:
        if self._order.is_due(phase):
            file = shadows.scores_file(phase, self._order.shadow)
            shadows.write_scores(file, self._sites.score(parameters))

    def _pretrain(self, needs_sums: bool) -> shadows.Pretraining:
        order, sums = self._order, dict[str, Sum]()
        phase = Phase(TRAIN, order.folder.pretraining, Train, self._settings.train.rounds, 0, TRAIN)
        plan = replace(self._plan, sums=sums if needs_sums else None)
        strategy = phase.begin(order.scope.request, plan, self._initial, self._initial)
        parameters, _, diverged = self._play(strategy, phase)
        if diverged:
            raise DivergedError(f"the training of shadow {order.shadow} diverged: {diverged}.")
        goal = goal_of(self._sites.tallies(parameters), *map(self._sites.counts, ("all", "keep")))
        return shadows.Pretraining(views(parameters), strategy.memory, sums, goal)

    def _pretraining(self, methods: list[Method]) -> shadows.Pretraining:
        """The stored one. The sums change no bit of it, so they can be made up for later."""
        file = self._order.folder.path / "shadows" / f"{self._order.shadow}.safetensors"
        needs_sums = any("sums" in method.strategy.needs_records for method in methods)
        if file.exists() and ((stored := shadows.read_pretraining(file)).sums or not needs_sums):
            return stored
        records = self._settings.record.sums and self._settings.train.server != SPECTRAL
        shadows.write_pretraining(file, trained := self._pretrain(records))
        return trained

    def run(self) -> None:
        """Store the margins of every model that lacks them."""
        order, settings, methods = self._order, self._settings, [*self._order.due_methods()]
        original, history, sums, goal = self._pretraining(methods)
        self._score(order.folder.original, ndarrays_to_parameters(original))
        training = Training(
            self._initial, settings.train.rounds, history, settings.starts_clean, {}, sums, (), goal
        )
        plan = replace(self._plan, training=training)
        for method in methods:
            played = Played(ndarrays_to_parameters(original), [])
            for phase in method_phases(
                method, order.folder.method(method.label), settings, training
            ):
                if phase.folder.path.name in SHADOWED_STAGES:
                    if not played.diverged:  # Its last finite model then stands for later ones.
                        start = views(played.parameters)
                        strategy = phase.begin(order.scope.request, plan, start, original)
                        played = self._play(strategy, phase)
                    self._score(phase.folder, played.parameters)
