"""What has been deleted of a request's data, and what is still kept.

The folder itself decides: a file that a restored backup has brought back counts as kept, whatever
a purge once did.
"""

import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from fugas_app.certificate.case import Case, Statement, written_out
from fugas_app.store.files import DRAFT
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_entries import LedgerRequest, PurgeRecord
from fugas_app.store.phase import INITIAL, SERVER_STATE, SITE_SUMS, PhaseFolder
from fugas_app.store.purge import folders_up_to, foreign_files
from fugas_app.store.recovery import carrying_sums, stale_sums
from fugas_app.store.site_sums import outdated_files
from fugas_app.store.sum_files import SumFiles, phases_with_sums
from fugas_app.store.tensors import read_arrays

_KEPT = {
    "models": "Earlier versions of the model, which may hold what was learnt from this data.",
    "scores": "Checks of the model, which may include its answers on single records.",
    "sums": "Totals of what a site added in training, which may include this data's part.",
    "site-figures": "The site's counts of records by kind, or the sizes of its contributions.",
}
_DELETED = {
    "models": "The earlier versions of the model",
    "scores": "The earlier model's stored answers on these records",
    "site-figures": "The site's counts of records by kind, and the sizes of its contributions",
}
_OUT_OF_REACH = (
    "Beyond this software's reach, and so not covered: the records and working copies at their "
    "site, backups, copies of earlier models that were exported or sent to sites, and what the "
    "software that carries messages or charts has stored. Ask the operator or the site about them."
)


class Holdings:
    """What the server's folder holds of data that the attempt `honoured` has unlearned."""

    def __init__(self, case: Case, honoured: LedgerRequest) -> None:
        self._out, self._manifest, self._removal = case.out, case.manifest, case.removal
        self._honoured = honoured
        self._folders = folders_up_to(case.manifest, honoured.number)
        self._result = case.out / read_receipt(case.out, honoured)["model-after"]["folder"]

    def _files(self, folders: list[str], *names: str) -> set[Path]:
        return {file for f in folders for name in names for file in (self._out / f).rglob(name)}

    def _has_models(self) -> bool:
        names = ("model.safetensors", "checkpoint.safetensors", SERVER_STATE)
        files = self._files(self._folders, *names, *(f".{name}{DRAFT}" for name in names))
        old = any(file.parent != self._result for file in files)
        return old or (not self._manifest.settings.starts_clean and (self._out / INITIAL).exists())

    def _has_scores(self) -> bool:
        same = [r.folder for r in self._manifest.ledger if self._removal.overlaps(r.removal)]
        files = self._files([*self._folders, *same], "scores.safetensors")
        if self._manifest.settings.is_exact:  # A head is scored at the remaining sites only.
            files -= {PhaseFolder(self._out / str(self._manifest.current)).scores_file}
        return bool(files)

    def _has_sums(self) -> bool:
        out, manifest, removal = self._out, self._manifest, self._removal
        if manifest.settings.is_exact:
            return any(file.parent.name == SITE_SUMS for file in outdated_files(out, manifest))
        if (carrying_sums if removal.is_partial else stale_sums)(out, manifest):
            return True
        owners = (SumFiles(phase, sys.maxsize).keys() for phase in phases_with_sums(out))
        return any(clients & set(removal.clients) for clients in owners)

    def _has_site_figures(self) -> bool:
        clients = set(self._removal.clients)
        histories = (PhaseFolder(self._out / t.folder).history for t in self._manifest.trainings)
        return any(self._manifest.clients[client].classes for client in clients) or any(
            clients & read_arrays(file)[0].keys() for file in histories if file.exists()
        )

    @cached_property
    def present(self) -> dict[str, bool]:
        """For each kind of thing, whether the folder still has any."""
        return {
            "models": self._has_models(),
            "scores": self._has_scores(),
            "sums": self._has_sums(),
            "site-figures": self._has_site_figures(),
        }

    def _is_in(self, purge: PurgeRecord, kind: str) -> bool:
        if not purge.closed or purge.last_request < self._honoured.number:
            return False
        if kind == "site-figures":
            return bool({*purge.deleted.get("class-counts", ())} & {*self._removal.clients})
        return any(name.partition("/")[0] in self._folders for name in purge.deleted.get(kind, ()))

    def deleted(self) -> Iterator[Statement]:
        """Say what is gone, and when the last purge that deleted any of it ended."""
        for kind in (kind for kind in _DELETED if not self.present[kind]):
            if purges := [purge for purge in self._manifest.purges if self._is_in(purge, kind)]:
                when = written_out(str(purges[-1].finished_at))
                yield Statement(f"{kind}-purged", f"{_DELETED[kind]}, on {when}.")
            elif kind == "models":
                text = f"{_DELETED[kind]} are no longer among the software's files."
                if not self._manifest.settings.is_exact:  # There, each request deletes them.
                    text += " No signed record says when they were deleted."
                yield Statement("models-gone", text)
        if not self.present["sums"]:
            text = "No separate copy is kept of what the model had learnt from this data."
            yield Statement("sums-gone", text)

    def kept(self) -> Iterator[Statement]:
        """Say what is still there, though it could be deleted."""
        for kind in (kind for kind, there in self.present.items() if there):
            yield Statement(f"{kind}-kept", _KEPT[kind])
        if any(self.present.values()):
            yield Statement("not-purged", "You can ask the operator to delete the above.")
        if foreign_files(self._out, self._manifest):
            text = "Files that were added to the software's own, and may be earlier models."
            yield Statement("foreign-files", text)


def _kept_for_good(case: Case) -> Iterator[Statement]:
    manifest, removal = case.manifest, case.removal
    model = "The current model, with any figures on how much each site added to it"
    if len(manifest.form.classes) > 1 and not (manifest.app or manifest.settings.is_exact):
        model += ", and the names of the categories that it tells apart"
    yield Statement("model-kept", f"{model}.")
    text = (
        "The request itself, its receipt, a log, and summary figures, which can name the site and "
        "give its number of records."
    )
    holdings = (manifest.clients[client].holding for client in removal.clients)
    if removal.samples:
        text += " A code for each record, by which its site keeps it out of training."
    if case.person and case.person.id:
        text += " The id and a code for each record, by which the site keeps them out of training. "
        text += "The operator cannot read either."
    if any(holding and holding.sketch for holding in holdings):
        text += " A short coded summary of the site's data, to notice if it returns."
    yield Statement("record-kept", text)
    yield Statement("out-of-reach", _OUT_OF_REACH)


def deleted_and_kept(case: Case) -> tuple[list[Statement], list[Statement]]:
    """Say what was deleted for the request, and what is still kept."""
    if case.honoured_by is None:
        deleted = []
        text = (
            "Assume that the server still has all that it had of this data: earlier models, test "
            "results, and totals of what each site added."
        )
        kept = [Statement("all-kept", text)]
    else:
        holdings = Holdings(case, case.honoured_by)
        deleted, kept = list(holdings.deleted()), list(holdings.kept())
    nothing = Statement("nothing-deleted", "This certificate vouches for no deletion.")
    return deleted or [nothing], [*kept, *_kept_for_good(case)]
