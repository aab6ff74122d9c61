"""Where a comparison keeps its exact head."""

from fugas_app.store.phase import STAGES, PhaseFolder, SeedFolder
from strategies import EXACT

VERDICT = "verdict.json"


def head_phases(folder: SeedFolder) -> dict[str, PhaseFolder]:
    """Return the folders of the head from before the request and after it, by stage."""
    return {stage: PhaseFolder(folder.method(EXACT) / stage) for stage in ("original", STAGES[0])}
