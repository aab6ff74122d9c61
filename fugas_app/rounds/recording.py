"""Open the record of the clients' sums for a phase: resume it, inherit it, or do without."""

from dataclasses import dataclass

from clients.protocol.recipe import SPECTRAL
from fugas_app.federation.members import Federation
from fugas_app.rounds.phases import Phase
from fugas_app.settings.keys import Settings
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.sum_files import SUMS, SumFiles, drop_sums
from strategies import DEFAULT_METHOD, UNDO
from strategies.core.base import UnlearningStrategy
from strategies.core.contributions import START, Contributions, Sum
from strategies.core.layout import Layout
from strategies.core.plan import Training
from strategies.core.updates import Weights


def _sums_of(parent: PhaseFolder, training: Training | None) -> SumFiles | None:
    # A method that reads the sums has them open already, and no file should be read twice.
    known = training.sums if training else None
    if isinstance(known, SumFiles) and known.path == parent.path / SUMS:
        return known
    return parent.sums()


@dataclass(frozen=True)
class Recorder:
    """Sees to a phase's sums at its start and at its end. The strategy adds to them between."""

    phase: Phase
    federation: Federation
    settings: Settings
    layout: Layout
    training: Training | None

    @property
    def _is_wanted(self) -> bool:
        is_linear = self.phase.strategy.keeps_sums and self.settings.train.server != SPECTRAL
        return self.phase.recorded and self.settings.record.sums and is_linear

    def would_record(self, weights: Weights) -> bool:
        """Whether a phase that begins from these first weights would keep sums."""
        return self._is_wanted and self._fits_the_budget(None, weights)

    def open(self, weights: Weights) -> SumFiles | None:
        """The phase's sums, or None. A record is whole or absent, so none begins midway."""
        folder, parent = self.phase.folder, self.phase.parent
        if not self._is_wanted:
            drop_sums(folder.path)
            return None
        inherited = _sums_of(parent, self.training) if parent else None
        sums = None
        if parent and inherited is None:
            self.federation.reporter.warn(
                f"{parent.path} has no usable sums, and none can begin midway. Until a retrain, "
                f"{UNDO} gives way to {DEFAULT_METHOD}."
            )
        elif folder.checkpoint_file.exists():
            if (sums := folder.sums()) is not None:
                sums.commit(folder.rounds_reached())
        elif self._fits_the_budget(inherited, weights):
            sums = self._begin(inherited)
        if sums is None:
            drop_sums(folder.path)
        return sums

    def _fits_the_budget(self, inherited: SumFiles | None, weights: Weights) -> bool:
        staying = set(inherited or ()) - set(self.federation.scope.request.clients)
        count = len({*self.federation.members, *staying})
        if self.settings.train.server != "fedavg":
            count *= 2  # Each client also has its share of the server's momentum.
        needed = count * sum(layer.nbytes for layer in self.layout.layers(weights)) / 1e9
        if 0 < (budget := self.settings.record.gigabytes) < needed:
            self.federation.reporter.warn(
                f"what each client adds is not recorded: it needs {needed:.3g} GB, and "
                f"record.gigabytes is {budget:g}. Forgetting will have to do without."
            )
        return needed <= budget

    def _begin(self, inherited: SumFiles | None) -> SumFiles:
        parent, leaving = self.phase.parent, self.federation.scope.request.clients
        sums = SumFiles.begin(self.phase.folder.path, inherited, without=leaving)
        if parent and self.training and not self.training.initial and START not in sums:
            # A purge has deleted the first weights. Without the leavers' sums they cannot be
            # worked out any more.
            model = self.layout.vector(parent.weights())
            sums[START] = Sum(Contributions(inherited).start(model), 0)
        return sums

    def close(self, strategy: UnlearningStrategy, weights: Weights) -> None:
        """After unlearning, make the sums add up to the model, whatever the method's steps were."""
        if self.training is None or strategy.contributions is None:
            return
        counts = {c: member.profile.count("keep") for c, member in self.federation.members.items()}
        strategy.contributions.balance(self.layout.vector(weights), counts)
