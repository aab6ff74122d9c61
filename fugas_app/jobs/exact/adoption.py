"""Make a new exact head a federation's current one, and leave nothing of the old behind."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clients.common.errors import InputError, natural_order
from clients.exact.cache import delete_cache
from clients.protocol.inventory import Inventory
from fugas_app.jobs.exact.rounds import Solution
from fugas_app.store.integrity import checked
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import find_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.site_sums import SITES, SiteSums, outdated_files


def store_head(
    out: Path, manifest: Manifest, folder: str, solution: Solution, sums: SiteSums
) -> PhaseFolder:
    """Write a head and the list of its sums, and bring the unsaved manifest in line with them."""
    phase = PhaseFolder(out / folder)
    solution.write(phase, manifest.settings, sums)
    manifest.hashes = {k: v for k, v in manifest.hashes.items() if not k.endswith(SITES)}
    checked(out, manifest, phase.model)
    checked(out, manifest, sums.write_list(phase.path))
    requested, sites = manifest.requested(), sums.facts()
    for client, record in manifest.clients.items():
        record.classes = dict(sites[client].counts) if client in sites else {}
        record.former_classes = []
        if client in requested.clients:  # The sketch is what notices if its data comes back.
            record.holding = record.holding and Inventory(sketch=record.holding.sketch)
    held = {name for facts in sites.values() for name in facts.classes_read}
    classes = manifest.settings.data.classes or sorted(
        {*held, *requested.classes}, key=natural_order
    )
    manifest.form = manifest.form.model_copy(update={"classes": tuple(classes)})
    return phase


def delete_outdated(out: Path) -> None:
    """Delete all that the saved manifest's head does not rest on, and simulated leavers' caches."""
    manifest = find_manifest(out, "federation")
    for file in outdated_files(out, manifest):
        file.unlink()
    if manifest and manifest.superlink is None:
        for client in manifest.requested().clients:
            delete_cache(manifest.settings.model, client)


@contextmanager
def one_version_only(out: Path) -> Iterator[None]:
    """However the block ends, keep only one version of each site's sums."""
    try:
        yield
    except BaseException:
        with suppress(InputError, OSError):  # The first error is the one to report.
            delete_outdated(out)
        raise
    delete_outdated(out)
