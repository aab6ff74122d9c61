"""What a worker is told about one shadow, and which of its files are yet to be made."""

from collections.abc import Iterator
from pathlib import Path

from clients.protocol.base_models import Instruction
from clients.protocol.instructions import Scope
from clients.protocol.run_setup import Setup
from fugas_app.settings.keys import Settings
from fugas_app.settings.methods import Method
from fugas_app.store.phase import STAGES, PhaseFolder, SeedFolder
from fugas_app.store.shadows import scores_file

SHADOWED_STAGES = STAGES[:2]


class ShadowOrder(Instruction):
    """One shadow of one request in a comparison. The worker reads and writes the run's folder."""

    out: Path
    request: int
    shadow: int
    settings: Settings
    setup: Setup
    scope: Scope
    methods: tuple[Method, ...]
    layers: tuple[str, ...]
    trainable: tuple[bool | None, ...]
    transposed: tuple[str, ...]

    @property
    def folder(self) -> SeedFolder:
        """The folder of the seed and request."""
        return SeedFolder(self.out, self.setup.seed, self.request)

    def is_due(self, phase: PhaseFolder) -> bool:
        """Whether the comparison has this model, and this shadow has not yet stood in for it."""
        return phase.done and not scores_file(phase, self.shadow).exists()

    def due_methods(self) -> Iterator[Method]:
        """Yield the methods that have yet to run in this shadow."""
        for method in self.methods:
            stages = (PhaseFolder(self.folder.method(method.label) / s) for s in SHADOWED_STAGES)
            if any(map(self.is_due, stages)):
                yield method
