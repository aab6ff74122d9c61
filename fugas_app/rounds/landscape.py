"""Have the clients survey the loss around a comparison's models."""

import numpy as np
from flwr.common import ndarrays_to_parameters

from clients.protocol.instructions import MeasureOrder
from fugas_app.federation.members import Federation
from fugas_app.rounds.measuring import collect_scores
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import SeedRecord
from fugas_app.store.phase import STAGES, PhaseFolder, SeedFolder
from fugas_app.store.tensors import read_facts, write_arrays


def wanted_landscapes(
    manifest: Manifest, record: SeedRecord, folder: SeedFolder
) -> list[PhaseFolder]:
    """List the models whose loss landscape has yet to be measured.

    Only the first request of the lowest seed gets any.
    """
    side = manifest.settings.audit.landscape
    if not side or record.seed != min(manifest.settings.seeds) or record.request > 1:
        return []
    unlearned = (PhaseFolder(folder.method(m.label) / STAGES[0]) for m in manifest.methods)
    phases = (folder.original, *unlearned)
    return [p for p in phases if not (p.landscape.exists() and read_facts(p.landscape) == side)]


def survey_landscape(federation: Federation, phase: PhaseFolder, side: int) -> None:
    """Have the clients measure the loss on a square grid around a model, and store the means."""
    if not phase.done:
        return
    parameters = ndarrays_to_parameters(phase.weights())
    tallies = collect_scores(federation, parameters, MeasureOrder(landscape=side), quorum=1).tallies
    surfaces = {}
    for part in ("keep", "forget"):
        losses = {
            c: tally.landscape[part] for c, tally in tallies.items() if part in tally.landscape
        }
        counts = [sum(getattr(federation.members[c].profile, part).values()) for c in losses]
        mean = np.average(list(losses.values()), axis=0, weights=counts)
        surfaces[part] = mean.reshape(side, side)
    write_arrays(phase.landscape, surfaces, side)
