"""Open the record of the clients' sums for a phase: resume it, inherit it, or do without."""

from dataclasses import dataclass

from fugas_app.federation.members import Federation
from fugas_app.rounds.phases import Phase
from fugas_app.settings.keys import Settings
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.sum_files import SUMS, SumFiles, drop_sums
from fugas_app.store.tensors import ModelCard
from strategies.core.contributions import Contributions
from strategies.core.layout import Layout
from strategies.core.plan import Training
from strategies.core.updates import Weights


@dataclass(frozen=True)
class PhaseRecord:
    """A phase's sums, with those of the model that the phase began from."""

    files: SumFiles
    parent: PhaseFolder | None
    inherited: SumFiles | None
    layout: Layout
    federation: Federation

    def balance(self, training: Training, weights: Weights) -> None:
        """Make the sums add up to the model again, whatever a method's steps were."""
        start = self.parent.weights() if self.parent else training.initial
        moved = self.layout.vector(start) - self.layout.vector(weights)
        counts = {c: member.profile.count("keep") for c, member in self.federation.members.items()}
        before = Contributions(self.inherited).total()
        Contributions(self.files).balance(moved + before, counts)


def _sums_of(parent: PhaseFolder, training: Training | None) -> SumFiles | None:
    # A method that reads the sums has them open already, and no file should be read twice.
    known = training.sums if training else None
    is_open = isinstance(known, SumFiles) and known.path == parent.path / SUMS
    return known if isinstance(known, SumFiles) and is_open else parent.sums()


def open_record(
    phase: Phase,
    federation: Federation,
    settings: Settings,
    card: ModelCard,
    weights: Weights,
    training: Training | None,
) -> PhaseRecord | None:
    """The phase's record, or None. It is whole or absent, so it never begins in mid-training."""
    if not phase.recorded:
        return None
    folder, parent, layout = phase.folder, phase.heir_of, Layout(card.trainable)
    inherited, files = _sums_of(parent, training) if parent else None, None
    if parent and inherited is None:
        pass  # There never was a record, or it was deleted while this phase stood still.
    elif folder.checkpoint_file.exists():
        if (files := folder.sums()) is not None:
            files.commit(folder.rounds_reached())
    else:
        leaving, budget = federation.scope.request.clients, settings.record.gigabytes
        clients = {*federation.members, *(set(inherited or ()) - set(leaving))}
        needed = len(clients) * sum(layer.nbytes for layer in layout.layers(weights)) / 1e9
        if needed <= budget:
            files = SumFiles.begin(folder.path, inherited, without=leaving)
        elif budget:
            federation.reporter.warn(
                f"what each client adds is not recorded: it needs {needed:.3g} GB, and "
                f"record.gigabytes is {budget:g}. Forgetting will have to do without."
            )
    if files is None:
        drop_sums(folder.path)
        return None
    return PhaseRecord(files, parent, inherited, layout, federation)
