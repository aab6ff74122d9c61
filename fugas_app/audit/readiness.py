"""Could a client's request be proved today? And if not, what is there to set?"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from clients.common.errors import quoted_list
from clients.protocol.canaries import CanarySettings, advised_count, highest_z
from clients.protocol.instructions import Tally
from clients.protocol.problems import BUILT_IN_TASKS
from fugas_app.audit.probes.tracer import CLEAR, z_of
from fugas_app.settings.keys import Settings
from fugas_app.store.manifest import Manifest
from fugas_app.store.phase import PhaseFolder

_MOST_ADVISED_REPEATS = 16


def canary_notice(canaries: CanarySettings) -> str:
    """The sentence with which every training that has canaries begins."""
    return (
        f"Canaries: each client also trains on {canaries.count} made-up samples, up to "
        f"{canaries.repeats} times per epoch, as evidence for a later request. That can cost a "
        "little accuracy. A run that begins with canaries.count=0 has none."
    )


def note_canaries(manifest: Manifest, tallies: Mapping[str, Tally]) -> None:
    """Record in the manifest how well the new current model knows each client's canaries."""
    for client, record in manifest.clients.items():
        record.canary_z = z_of([tallies[client].kept_canaries]) if client in tallies else None


def canary_readings(out: Path, manifest: Manifest) -> dict[str, float | None]:
    """Each remaining client's latest canary z. An unfinished training's rounds count too."""
    if manifest.settings.is_exact:  # Its requests need no evidence.
        return {}
    found = {client: record.canary_z for client, record in manifest.clients.items()}
    if manifest.settings.canaries.count and not (last := manifest.trainings[-1]).done:
        for row in PhaseFolder(out / last.folder).rows():
            found |= {client: dose["z"] for client, dose in row.get("canaries", {}).items()}
    left = manifest.requested().clients
    return {client: found[client] for client in manifest.clients if client not in left}


def is_provable(manifest: Manifest, client: str, canary_z: float | None) -> bool:
    """Whether any of a client's traces is so clear that the audit could see it go."""
    readings = [manifest.clients[client].trace]
    if manifest.settings.starts_clean:
        readings.append(canary_z)
    return any(z is not None and z > CLEAR for z in readings)


def _remedy(settings: Settings, classes: int, trained: int, finished: bool) -> str:
    if settings.task not in BUILT_IN_TASKS:  # It can have no canaries.
        return "Only a new run can have a stronger tracer: raise tracer.strength."
    canaries, advised = settings.canaries, advised_count(classes)
    if not settings.starts_clean:
        return (
            "Canaries cannot supply it, since they say nothing of what the starting weights had "
            "learnt. They count in a run without weights, or with public-weights=true."
        )
    if not canaries.count:
        return f"Only a new run can have canaries: --set canaries.count={advised}."
    changes = []
    if canaries.count < advised:
        changes.append(f"canaries.count={advised}")
    if canaries.target_z < CanarySettings().target_z:
        changes.append(f"canaries.target-z={CanarySettings().target_z:g}")
    if canaries.repeats < _MOST_ADVISED_REPEATS:
        changes.append(f"canaries.repeats={min(2 * canaries.repeats, _MOST_ADVISED_REPEATS)}")
    if finished:
        changes.append(f"train.rounds={trained + max(trained // 2, 1)}")
    flags = " ".join(f"--set {change}" for change in changes)
    if (highest := highest_z(canaries.count, classes)) <= CLEAR:
        return f"With {canaries.count} canaries, z ends at {highest:.1f}. Train with {flags}."
    if finished:
        return f"Train on with {flags}."
    return "z rises with training." + (f" If it stays low, train with {flags}." if flags else "")


def advice(out: Path, manifest: Manifest, trained: int) -> Iterator[str]:
    """Name the clients whose requests could not be proved today, and say what to set."""
    weak = [
        client
        for client, z in canary_readings(out, manifest).items()
        if not is_provable(manifest, client, z)
    ]
    if weak:
        classes, finished = manifest.form.canary_labels, manifest.trainings[-1].done
        yield (
            f"An approximate method's work for client {quoted_list(weak)} could not be proved "
            f"today, since that needs a z over {CLEAR:g}. "
            + _remedy(manifest.settings, classes, trained, finished)
        )
