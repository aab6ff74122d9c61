"""Take pretrainings and Retrains from another comparison, so that they are paid for once."""

from pathlib import Path

from clients.common.errors import InputError
from clients.protocol.schema import Schema
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.keys import Settings
from fugas_app.store.compatibility import check_reuse
from fugas_app.store.files import write_whole
from fugas_app.store.manifest_entries import SeedRecord
from fugas_app.store.phase import FROZEN, INITIAL, STAGES, PhaseFolder, SeedFolder
from strategies import RETRAIN

_MEASURED = ("accuracy", "tracer_z", "canary_z", "asr", "trigger_accuracy")


def _borrow(ours: PhaseFolder, theirs: PhaseFolder, measured: tuple[str, ...] = ()) -> None:
    if theirs.done and not (ours.done or ours.rounds_reached() or theirs.summary().diverged):
        ours.borrow(theirs, measured)


class ReusedComparison:
    """The comparison that `--from` names, whose finished phases a new one copies."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.manifest = folder, check_reuse(settings, folder)
        self._settings = settings

    def _records(self, seed: int) -> list[SeedRecord]:
        return [record for record in self.manifest.seeds if record.seed == seed]

    def check(self, record: SeedRecord, form: Schema) -> None:
        """Refuse to reuse a pretraining that had other data or another backdoor."""
        theirs = self._records(record.seed)[:1]
        if form != self.manifest.form or not all(map(record.same_data_as, theirs)):
            raise InputError(f"{self.folder} was trained on other data. Leave out --from.")
        if any(other.trigger != record.trigger for other in theirs):
            raise InputError(
                f"the pretraining in {self.folder} differs in its backdoor, which the clients that "
                "leave plant. Leave out --from. To share one among requests, set "
                "backdoor.plant=false in both."
            )

    def _same_request(self, records: list[SeedRecord], number: int) -> SeedRecord | None:
        """Find the reused comparison's request whose Retrain left out the same data.

        A Retrain leaves out a request's data, and in a sequence that of all requests before it.
        """

        def left_out(settings: Settings, among: list[SeedRecord], place: int) -> list[RequestSpec]:
            chosen = among[0 if settings.then else place : place + 1]
            return [record.target or RequestSpec(clients=settings.forget) for record in chosen]

        wanted, theirs = left_out(self._settings, records, number), self._records(records[0].seed)
        # A list's file may have changed since. A share is drawn from the seed.
        if any(not w.endswith("%") for target in wanted for w in target.sample_lists.values()):
            return None
        alike = (
            r for n, r in enumerate(theirs) if left_out(self.manifest.settings, theirs, n) == wanted
        )
        return next(alike, None)

    def copy_into(self, out: Path, records: list[SeedRecord], retrains: bool) -> None:
        """Copy one seed's pretraining to `out`, and with `retrains` its matching Retrains."""
        seed = records[0].seed
        matches = [self._same_request(records, n) for n in range(len(records))]
        same = matches[0] is not None and matches[0].request <= 1
        theirs = SeedFolder(self.folder, seed).pretraining
        for name in (FROZEN, INITIAL):  # These files say which arrays are sent to clients.
            if theirs.done and (file := theirs.path.with_name(name)).exists():
                write_whole(SeedFolder(out, seed).path / name, file.read_bytes())
        _borrow(SeedFolder(out, seed).pretraining, theirs, () if same else _MEASURED)
        for record, other in zip(records, matches, strict=True):
            if other is None or not retrains:
                continue
            here = SeedFolder(out, seed, record.request)
            there = SeedFolder(self.folder, seed, other.request)
            pairs = [(here.method(RETRAIN), there.method(RETRAIN))]
            if self._settings.audit.second_retrain:
                pairs.append((here.second_retrain, there.second_retrain))
            for target, source in pairs:
                _borrow(PhaseFolder(target / STAGES[0]), PhaseFolder(source / STAGES[0]))
