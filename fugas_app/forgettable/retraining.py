"""Retrain for a user's app: redo each training with its strategy, without the sites that left."""

from dataclasses import replace

from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.hooked_start import HookedStart, StartArguments, State
from fugas_app.forgettable.recorded_phase import RecordedPhase
from fugas_app.forgettable.training import stored_configs
from fugas_app.forgettable.undoing import require_a_model
from fugas_app.store.phase import PhaseFolder, Row


def retrain(run: AppRun, arguments: StartArguments, folder: PhaseFolder) -> RecordedPhase:
    """Train from the initial arrays to the end, or from the checkpoint in `folder`."""
    phase = RecordedPhase(run, folder, run.initial())
    state: State | None = phase.resume()
    if state is None:
        phase.begin(None)

    def check(row: Row, has_model: bool) -> None:
        row["round"] = len(phase.rows)
        require_a_model(has_model, row.get("missing", {}), row["sites"])

    for training in run.manifest.trainings:
        end = training.rounds_before + PhaseFolder(run.out / training.folder).summary().rounds
        if len(phase.rows) >= end:
            continue
        first = 0 if training.goes_on else training.rounds_before
        configs = stored_configs(run.out, training)
        own = replace(arguments, train_config=configs["train"], evaluate_config=configs["evaluate"])
        done = phase.rows[first:]
        run.reset_strategy()
        start = HookedStart(phase, own, done, (state or {}) if done else {}, check)
        start.run(end - first)
        state = start.state()
    return phase
