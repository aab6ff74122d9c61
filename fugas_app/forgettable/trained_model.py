"""Begin a folder from a model that was trained without us, as if its training were on record."""

import re
from collections.abc import Collection

from clients.common.errors import InputError, quoted, quoted_list
from clients.data.sample_lists import spelling_key
from clients.protocol.problems import NO_CLASS
from fugas_app.errors import RunError
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import (
    Arrays,
    are_equal,
    differing_array,
    require_storable,
)
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.recorded_phase import RecordedPhase
from fugas_app.forgettable.site_grid import waited_for
from fugas_app.forgettable.strategy_reset import first_state_of, write_packed
from fugas_app.forgettable.strategy_state import setting_of
from fugas_app.forgettable.training import finish, store_beginning, store_configs
from fugas_app.store.manifest_entries import ClientRecord
from fugas_app.store.phase import FIRST_STATE, PhaseFolder
from fugas_app.store.signing import create_keys


def _require_unlike(leaving: Collection[str], connected: Collection[str]) -> None:
    """The name of a leaver who is away cannot be checked, unless it looks like another site's."""
    known = {spelling_key(re.sub(r"[-_.]", "", site)): site for site in connected}
    for name in set(leaving) - set(connected):
        if site := known.get(spelling_key(re.sub(r"[-_.]", "", name))):
            raise InputError(f"site {quoted(name)} is not connected. Did you mean {quoted(site)}?")


def _sites(
    run: AppRun, leaving: Collection[str], retained: Collection[str], wait: float
) -> set[str]:
    """A new folder knows no sites, so it takes those that are connected, or the user's list."""
    fewest = max(setting_of(run.strategy, f"min_available_{n}", 2) for n in ("nodes", "clients"))
    needed, fewest = (set(retained), 0) if retained else (set(leaving), fewest)
    sites = set(run.manifest.clients)

    def are_there() -> bool:
        while found := set(run.grid.connected().values()) - sites:  # More may come meanwhile.
            sites.update(found)
        return sites >= needed and len(sites) >= fewest

    waited_for(are_there, wait)
    _require_unlike(leaving, sites)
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
    model: Arrays,
    clean: Arrays | None,
    rounds: int | None,
    arguments: StartArguments,
    leaving: Collection[str],
    retained: Collection[str],
    wait: float,
) -> None:
    """Make the model the folder's current one, unless an earlier call has done so."""
    if clean is None:
        raise InputError("model= needs clean_arrays=: first arrays that never saw the data.")
    if not (type(rounds) is int and rounds > 0):
        raise InputError(f"model= needs the training's num_rounds, not {rounds!r}.")
    for arrays in (model, clean):
        require_storable(arrays)
    if wrong := differing_array(clean, model):
        raise InputError(f"model and clean_arrays differ in the array {quoted(wrong)}.")
    if are_equal(clean, model):
        raise InputError("clean_arrays are the trained model. Pass newly drawn arrays.")
    manifest = run.manifest
    folder = PhaseFolder(run.out / manifest.trainings[0].folder)
    is_new = manifest.current is None and not folder.rows()
    if not (is_new or (manifest.current and run.has_trained(model))):
        raise InputError(f"{run.out} holds another model. Leave model= out, or choose another out.")
    if is_new or (run.is_imported() and manifest.current == folder.path.name):
        for site in sorted(_sites(run, leaving, retained, wait)):
            record = manifest.clients.setdefault(site, ClientRecord())
            record.classes = record.classes or {NO_CLASS: 0}
        manifest.save(run.out)
    if not is_new:
        return
    # The run begins from the clean arrays, so that no later word can make the old model its start.
    store_beginning(run, clean, clean=True)
    first, names = first_state_of(run.strategy, model)
    write_packed(run.out / FIRST_STATE, first)
    run.save_if_grown(names)
    run.replace_old_arrays(clean, drops_state=True, old_model=model)
    store_configs(folder, arguments)
    finish(RecordedPhase(run, folder, model), {"strategy": {}}, rounds)
    create_keys(run.out)
