"""Put an exact head beside the trained models of a comparison, on the same clients and requests."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from clients.protocol.instructions import Scope
from clients.protocol.run_setup import Setup, TracerSettings
from fugas_app.audit.doubts import EXACTLY, copies, is_from_a_folder, on_the_word, unless_doubted
from fugas_app.audit.exact_head import VERDICT, head_phases
from fugas_app.audit.findings import finding
from fugas_app.federation.members import Federation
from fugas_app.jobs.comparison_requests import ComparisonRequest
from fugas_app.jobs.exact.rounds import ExactRounds, Solution, shaped_sums
from fugas_app.settings.keys import Settings
from fugas_app.store.files import to_json, write_whole
from fugas_app.store.phase import SITE_SUMS, SeedFolder
from fugas_app.store.site_sums import SiteSums


def _honour(
    federation: Federation,
    settings: Settings,
    folder: SeedFolder,
    case: ComparisonRequest,
    original: Solution,
    all_sums: SiteSums,
) -> None:
    """Each request starts from all sites' sums, and leaves out the sequence's earlier data too."""
    removal, (before, after) = case.scope.barred, head_phases(folder).values()
    federation.shake_hands(federation.setup, scope := Scope(excluded=removal))
    sums = SiteSums(all_sums.folder, all_sums.entries)
    rounds, due = ExactRounds(settings, scope, sums), all_sums.holders(removal)
    solution = rounds.collect(federation, due, due)
    original.tallies = rounds.measure(federation, original.head)
    solution.tallies = rounds.measure(federation, solution.head)
    sketches = {client: site.sketch for client, site in all_sums.entries.items()}
    doubts = [*copies(removal, sketches, removal.clients), *shaped_sums(sums)]
    inventories = {client: federation.members[client].handshake.holding for client in due}
    if unchecked := [client for client, own in inventories.items() if own and own.missing]:
        doubts.append(finding("vouched", clients=unchecked))
    if is_from_a_folder(settings) and not settings.public_weights:
        doubts.append(on_the_word(settings))
    write_whole(after.path.with_name(VERDICT), to_json(unless_doubted(EXACTLY, doubts).row()))
    original.write(before, settings, all_sums)
    solution.write(after, settings, sums)


def compare_head(
    federation: Federation,
    settings: Settings,
    out: Path,
    setup: Setup,
    cases: Sequence[ComparisonRequest],
) -> None:
    """Solve for one seed's head and honour each request, on data with nothing planted in it.

    The head is on the run's pretrained model, or else on the samples' own values.
    """
    folders = [SeedFolder(out, case.record.seed, case.record.request) for case in cases]
    if all(phase.done for folder in folders for phase in head_phases(folder).values()):
        return
    if not settings.is_pretrained:
        settings = settings.model_copy(update={"model": "auto"})
    plain = {"agreed": None, "trigger": None, "tracer": TracerSettings(), "model": settings.model}
    federation.shake_hands(setup.model_copy(update=plain), Scope())
    sums = SiteSums(out / SITE_SUMS)
    try:
        everyone = list(federation.members)
        original = ExactRounds(settings, Scope(), sums).collect(federation, everyone, everyone)
        for folder, case in zip(folders, cases, strict=True):
            _honour(federation, settings, folder, case, original, sums)
    finally:
        if sums.folder.exists():
            shutil.rmtree(sums.folder)
