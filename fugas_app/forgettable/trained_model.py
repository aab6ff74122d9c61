"""Begin a folder from a model that was trained without us, as if its training were on record."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from clients.common.errors import InputError, quoted, quoted_list
from clients.protocol.problems import NO_CLASS
from fugas_app.errors import RunError
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays, SummedArrays, are_equal, require_storable
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.recorded_phase import RecordedPhase
from fugas_app.forgettable.strategy_reset import first_state_of, write_packed
from fugas_app.forgettable.strategy_state import setting_of
from fugas_app.forgettable.training import finish, store_beginning, store_configs
from fugas_app.store.manifest_entries import ClientRecord
from fugas_app.store.phase import FIRST_STATE, PhaseFolder
from fugas_app.store.signing import create_keys


@dataclass(frozen=True)
class TrainedModel:
    """All that the user tells of such a training. `first` are arrays that never saw the data."""

    model: Arrays
    first: Arrays
    rounds: int

    def __post_init__(self) -> None:
        if not (type(self.rounds) is int and self.rounds > 0):
            raise InputError(f"model= needs the training's num_rounds, not {self.rounds!r}.")
        for arrays in (self.model, self.first):
            require_storable(arrays)
        summed = SummedArrays.of(self.first)
        wrong = summed.mismatch(self.model) or min(self.model.keys() ^ self.first, default=None)
        if wrong and summed.shapes:
            raise InputError(f"model and clean_arrays differ in the array {quoted(wrong)}.")
        if are_equal(self.first, self.model):
            raise InputError("clean_arrays are the trained model. Pass newly drawn arrays.")


def _sites(
    run: AppRun, leaving: Collection[str], retained: Collection[str], wait: float
) -> set[str]:
    """A new folder knows no sites, so it takes those that are connected, or the user's list."""
    known, deadline = set(run.manifest.clients), time.monotonic() + wait
    fewest = max(setting_of(run.strategy, f"min_available_{n}", 2) for n in ("nodes", "clients"))
    needed, fewest = (set(retained), 0) if retained else (set(leaving), fewest)
    while True:
        count, sites = len(run.grid.sites), known | set(run.grid.connected().values())
        if len(run.grid.sites) > count:  # More may have connected in the meantime.
            continue
        if (sites >= needed and len(sites) >= fewest) or time.monotonic() >= deadline:
            break
        time.sleep(0.3)
    found = f"site {quoted_list(sites)}" if sites else "none"
    way = "name the sites that stay, with retained=[...]"
    if unknown := needed - sites:
        problem = f"site {quoted_list(unknown)} is not connected, so its name cannot be checked."
        advice = "start it" if retained else way
        raise InputError(f"{problem} Connected: {found}. If the name is right, {advice}.")
    if retained:
        return {*leaving, *retained}
    if len(sites) < fewest:
        raise RunError(f"the strategy needs {fewest} sites. Connected: {found}. Wait, or {way}.")
    if not sites - set(leaving):
        raise InputError("that would forget every site. At least one must be retained.")
    return sites


def enter_model(
    run: AppRun,
    trained: TrainedModel,
    arguments: StartArguments,
    leaving: Collection[str],
    retained: Collection[str],
    wait: float,
) -> None:
    """Make the model the folder's current one, unless an earlier call has done so."""
    manifest = run.manifest
    folder = PhaseFolder(run.out / manifest.trainings[0].folder)
    is_new = manifest.current is None and not folder.rows()
    if not (is_new or (manifest.current and run.has_trained(trained.model))):
        raise InputError(f"{run.out} holds another model. Leave model= out, or choose another out.")
    if is_new or (run.is_imported() and manifest.current == folder.path.name):
        for site in sorted(_sites(run, leaving, retained, wait)):
            record = manifest.clients.setdefault(site, ClientRecord())
            record.classes = record.classes or {NO_CLASS: 0}
        manifest.save(run.out)
    if not is_new:
        return
    # The run begins from the clean arrays, so that no later word can make the old model its start.
    store_beginning(run, trained.first, clean=True)
    first, names = first_state_of(run.strategy, trained.model)
    write_packed(run.out / FIRST_STATE, first)
    run.save_if_grown(names)
    run.replace_old_arrays(trained.first, drops_state=True, old_model=trained.model)
    store_configs(folder, arguments)
    finish(RecordedPhase(run, folder, trained.model), {"strategy": {}}, trained.rounds)
    create_keys(run.out)
