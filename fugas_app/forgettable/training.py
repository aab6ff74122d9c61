"""Train with a user's strategy: begin a folder, resume its training, or train it further."""

import copy
from dataclasses import replace
from typing import Any

from flwr.serverapp.strategy import Result, Strategy

from clients.common.errors import InputError
from clients.protocol.schema import Schema
from fugas_app.audit.receipt_text import still_open
from fugas_app.forgettable.app_audit import evaluated, keep_scores
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays, SummedArrays, are_equal, as_numpy, require_storable
from fugas_app.forgettable.hooked_start import HookedStart, StartArguments, State
from fugas_app.forgettable.recorded_phase import RecordedPhase
from fugas_app.forgettable.strategy_reset import read_packed, write_packed
from fugas_app.forgettable.strategy_state import only_scalars, storable
from fugas_app.settings.keys import Settings
from fugas_app.store.integrity import checked
from fugas_app.store.ledger import rounds_trained
from fugas_app.store.manifest import Manifest, library_versions
from fugas_app.store.manifest_entries import AppRecord, TrainingRecord
from fugas_app.store.phase import FIRST_STATE, INITIAL, PhaseFolder, Row
from fugas_app.store.recovery import commit
from fugas_app.store.tensors import write_arrays

CONFIGS, LAST_SETTINGS = "configs.safetensors", "last-settings.safetensors"
"""In a training's folder: the configs that it was given, and the scalars of its last state."""


def new_manifest(strategy: Strategy) -> Manifest:
    """The manifest of a folder in which no training has begun."""
    return Manifest(
        kind="federation",
        app=AppRecord(strategy=type(strategy).__name__),
        settings=Settings(),
        versions=library_versions(),
        form=Schema(classes=(), shape=()),
        trainings=[TrainingRecord(folder="training-1", rounds_before=0)],
    )


def store_beginning(run: AppRun, arrays: Arrays, clean: bool) -> None:
    """Until a round has been stored, each call may bring another model or strategy."""
    require_storable(arrays)
    if (run.out / INITIAL).exists():  # This very object may have made the attempt before.
        run.reset_strategy(arrays, arrays)
    run.manifest.hashes = {}
    run.manifest.settings = run.manifest.settings.model_copy(update={"public_weights": clean})
    run.manifest.app = AppRecord(strategy=type(run.strategy).__name__)
    run.manifest.save(run.out)
    write_packed(run.out / FIRST_STATE, storable(run.strategy))
    SummedArrays.of(arrays).write(run.out / INITIAL, arrays)
    checked(run.out, run.manifest, run.out / INITIAL)
    run.manifest.save(run.out)


def last_settings(run: AppRun) -> State:
    """The scalars that the last finished training had changed, such as a decayed rate."""
    finished = [training for training in run.manifest.trainings if training.done]
    return dict(read_packed(run.out / finished[-1].folder / LAST_SETTINGS)) if finished else {}


def _open_phase(run: AppRun, record: TrainingRecord) -> tuple[RecordedPhase, State]:
    """The training's phase, and the state from which its strategy goes on."""
    current = run.manifest.current
    phase = RecordedPhase(run, PhaseFolder(run.out / record.folder), run.current())
    if (state := phase.resume()) is not None:
        return phase, state
    parent = PhaseFolder(run.out / current) if current else None
    follows_training = parent is not None and parent.server_state.exists()
    phase.begin(parent, keeps_momentum=follows_training)
    if parent and not follows_training:
        run.reset_strategy(phase.arrays)
    if not record.goes_on:
        return phase, {}
    if parent and follows_training:
        return phase, read_packed(parent.server_state)
    return phase, last_settings(run)


def finished_rows(run: AppRun) -> list[Row]:
    """The rounds of all finished trainings. Of those that ran without us, nothing is known."""
    phases = (PhaseFolder(run.out / t.folder) for t in run.manifest.trainings if t.done)
    return [row for phase in phases for row in phase.rows() or [{}] * phase.summary().rounds]


def _adopt(run: AppRun, record: TrainingRecord) -> None:
    record.done, run.manifest.current, run.manifest.utility = True, record.folder, None
    checked(run.out, run.manifest, PhaseFolder(run.out / record.folder).model)
    commit(run.out, run.manifest)


def finish(phase: RecordedPhase, state: State, unseen_rounds: int = 0) -> None:
    """Store the last training's model with the strategy's `state`, and make it current."""
    folder = phase.folder
    write_packed(folder.server_state, state)
    scalars: dict[str, Any] = {"strategy": only_scalars(state["strategy"])}
    write_packed(folder.path / LAST_SETTINGS, state | scalars | {"lost": []})
    write_arrays(folder.history, {})
    phase.finish(unseen_rounds=unseen_rounds)
    _adopt(phase.run, phase.run.manifest.trainings[-1])


def _check_result(phase: RecordedPhase, result: Result) -> None:
    """Say so if the strategy's own `start` has returned a model that the folder does not hold."""
    arrays = getattr(result, "arrays", None)
    if not arrays or are_equal(as_numpy(arrays), phase.arrays):
        return
    name = type(phase.run.strategy).__name__
    if not phase.rows:
        raise InputError(
            f"{name}.start never called self.aggregate_train, so nothing was recorded and no site "
            "could be forgotten. Let it call self.configure_train and self.aggregate_train."
        )
    phase.run.reporter.warn(
        f"{name}.start returned another model than its last aggregate_train did. The folder holds "
        "the latter, and requests, receipts and exports are about that model alone."
    )


def _rounds_to_reach(run: AppRun, given: Arrays, rounds: int) -> tuple[int, bool]:
    """The folder's total of rounds after this call, and whether `rounds` was that total."""
    manifest, trained = run.manifest, rounds_trained(run.out, run.manifest)
    last = manifest.trainings[-1]
    is_total = manifest.current is None or not are_equal(given, run.current())
    total = rounds if is_total else (trained if last.done else last.rounds_before) + rounds
    if total < trained:
        raise InputError(
            f"{run.out} has been trained for {trained} rounds. To train on, set num_rounds to the "
            "new total, or pass the arrays of Forgettable.current_arrays() and the number of "
            "further rounds. For a new model, choose another out."
        )
    if is_total and trained:
        run.reporter.warn(
            f"{run.out} holds a model of {trained} rounds, which takes the place of the arrays "
            f"given. {total - trained} of {total} rounds are left. For a new model, choose "
            "another out."
        )
    return total, is_total


def train(
    run: AppRun, given: Arrays, clean: bool, rounds: int, arguments: StartArguments
) -> Result:
    """Run the strategy's `start` on the folder's model, and return its result.

    `clean` is the user's word on the `given` arrays, and counts if the folder began from those.
    """
    manifest, out = run.manifest, run.out
    last = manifest.trainings[-1]
    if manifest.current is None and not rounds_trained(out, manifest):
        store_beginning(run, given, clean)
    elif clean and not manifest.settings.public_weights and are_equal(run.initial(), given):
        manifest.vouch_for_first_weights()
        manifest.save(out)
    run.require_same_model(given, "the arrays given are of")
    run.require_strategy_free_of(manifest.forgotten().clients)
    total, is_total = _rounds_to_reach(run, given, rounds)
    if not last.done and PhaseFolder(out / last.folder).done:  # It was killed at its very end.
        _adopt(run, last)
    trained = rounds_trained(out, manifest)
    if last.done and total == trained:
        finished = RecordedPhase.finished(run, PhaseFolder(out / str(manifest.current)))
        done = finished_rows(run) if is_total else []
        return HookedStart(finished, arguments, done, {}).run(len(done))
    if last.done:
        name = f"training-{len(manifest.trainings) + 1}"
        manifest.trainings.append(
            TrainingRecord(folder=name, rounds_before=trained, goes_on=is_total)
        )
        manifest.save(out)
    record = manifest.trainings[-1]
    phase, state = _open_phase(run, record)
    store_configs(phase.folder, arguments)

    def number(row: Row, _: bool) -> None:
        row["round"] = record.rounds_before + len(phase.rows)

    earlier = finished_rows(run) if record.goes_on else []
    start = HookedStart(phase, arguments, [*earlier, *phase.rows], state, number)
    result = start.run(len(earlier) + total - record.rounds_before)
    _check_result(phase, result)
    state = start.noted_state()
    if run.grid.keeps_state():
        at_sites = replace(arguments, evaluate_fn=None)
        keep_scores(phase.folder, evaluated(run, at_sites, phase.arrays))
    finish(phase, state)
    for sentence in still_open(manifest):
        run.reporter.warn(sentence)
    return result


def store_configs(folder: PhaseFolder, arguments: StartArguments) -> None:
    """Keep a training's configs for the requests that must redo it."""
    configs = {"train": arguments.train_config, "evaluate": arguments.evaluate_config}
    write_packed(folder.path / CONFIGS, configs)


def as_trained(arguments: StartArguments, run: AppRun, place: int = -1) -> StartArguments:
    """The arguments, with the configs that a training was last given unless they have their own."""
    configs = read_packed(run.out / run.manifest.trainings[place].folder / CONFIGS)
    return replace(
        arguments,
        train_config=copy.deepcopy(arguments.train_config) or configs["train"],
        evaluate_config=copy.deepcopy(arguments.evaluate_config) or configs["evaluate"],
    )
