"""Send a run's stored rounds and findings to W&B, on a thread whose failure costs nothing."""

import importlib
import json
import os
import queue
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from fugas_app.offline import QUIET
from fugas_app.settings.keys import WandbSettings
from fugas_app.store.files import to_json, write_whole
from fugas_app.store.phase import PhaseFolder, Row, staged_rows

CONNECT_SECONDS, FINISH_SECONDS = 30, 300
SENT = "wandb-sent.json"
_CURVES = {
    "accuracy": "Accuracy",
    "loss": "Loss",
    "asr": "Backdoor success (ASR)",
    "tracer_z": "Tracer z",
    "canary_z": "Canary z",
    "forget_norm": "Norm of the forgetting update",
    "angles_before_mean": "Angle to the retained updates, before the projection",
    "angles_after_mean": "Angle to the retained updates, after the projection",
}


@dataclass(frozen=True)
class Track:
    """The stored phases, config and summary that together become one W&B run."""

    name: str
    config: Mapping[str, Any]
    phases: Mapping[str, PhaseFolder]
    summary: Callable[[], Row]

    def steps(self) -> Iterator[Row]:
        """Yield the rounds of all stages as W&B steps, numbered from the request."""
        for number, row in enumerate(staged_rows(self.phases), start=1):
            step = {key: value for key, value in row.items() if isinstance(value, int | float)}
            del step["ended"]
            for key in ("angles_before", "angles_after"):
                if angles := [a for a in row.get(key, {}).values() if a is not None]:
                    step |= {f"{key}_mean": fmean(angles), f"{key}_max": max(angles)}
            yield step | {"round": number, "stage": row["stage"]}


def _overlaid(tracks: Sequence[Track]) -> Iterator[tuple[str, Any]]:
    """Make a chart for each measure, with a line for each method. W&B would average a group."""
    import wandb

    steps = [(track.name, step) for track in tracks for step in track.steps()]
    for key, title in _CURVES.items():
        if points := [[step["round"], step[key], name] for name, step in steps if key in step]:
            table = wandb.Table(["round", key, "method"], points)
            yield f"curves/{key}", wandb.plot.line(table, "round", key, "method", title)


def forget_sent(out: Path, label: str) -> None:
    """Mark a method's runs and the summary as not yet sent, since the method runs again."""
    if (out / SENT).exists():
        stale = (f"{label} seed ", "summary of ")
        kept = [
            sent for sent in json.loads((out / SENT).read_bytes()) if not sent[-1].startswith(stale)
        ]
        write_whole(out / SENT, to_json(kept))


def log_to_open_run(rows: Sequence[Row], receipt: Row, warn: Callable[[str], None]) -> None:
    """Log a request's rounds and result, which name no site, to the run of a user's own app."""
    if not (run := getattr(sys.modules.get("wandb"), "run", None)):
        return
    lead = f"fugas/request-{receipt['request']}/"

    def numbers(row: Row) -> Row:
        return {lead + k: v for k, v in row.items() if isinstance(v, int | float) and k != "ended"}

    try:
        run.define_metric(f"{lead}*", step_metric=f"{lead}round")  # The app's steps are its own.
        for row in rows:
            run.log(numbers(row))
        run.summary.update(numbers(receipt["audit"][-1]) | {f"{lead}verdict": receipt["verdict"]})
    except Exception as error:
        warn(f"The request could not be logged to W&B: {error}")


class Tracker:
    """Logs runs to W&B in the background, and notes in the folder which have been sent."""

    def __init__(self, settings: WandbSettings, out: Path) -> None:
        self._settings, self._out = settings, out
        self._work: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._runs: dict[str, Any] = {}
        self._ids: dict[str, str] = {}
        self._logged: dict[str, int] = {}
        self.failure: str | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        if settings.mode != "off":
            with self._noting_failure():
                os.environ["WANDB_ERROR_REPORTING"] = QUIET["WANDB_ERROR_REPORTING"]
                # Not on the thread: this import parses source code, and Python 3.11's parser
                # fails when two threads use it at once.
                importlib.import_module("wandb")
                self._thread.start()

    def follow(self, track: Track) -> None:
        """Log the rounds of a run that are complete, and keep that run open."""
        self._enqueue(partial(self._log, track, final=False))

    def complete(self, track: Track) -> None:
        """Log the rest of a run's rounds and its summary, and finish that run."""
        self._enqueue(partial(self._log, track, final=True))

    def summarise(
        self,
        columns: Sequence[str],
        rows: Sequence[Row],
        figures: Sequence[Path],
        tracks: Sequence[Track],
    ) -> None:
        """Log a comparison's table, its figures and its methods' curves, as a run of their own."""
        self._enqueue(partial(self._summarise, columns, rows, figures, tracks))

    def close(self) -> str | None:
        """Wait for the thread. Returns what went wrong, if anything did."""
        if self._thread.is_alive():
            self._work.put(None)
            self._thread.join(FINISH_SECONDS)
        return f"no answer within {FINISH_SECONDS} s" if self._thread.is_alive() else self.failure

    def _enqueue(self, work: Callable[[], None]) -> None:
        if self._thread.is_alive():
            self._work.put(work)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = " ".join(str(error).split())[:300] or type(error).__name__

    def _serve(self) -> None:
        with self._noting_failure():
            while work := self._work.get():
                work()
            for run in self._runs.values():
                run.finish(exit_code=1)

    def _start(self, name: str, job_type: str, config: Mapping[str, Any]) -> Any:
        import wandb

        run = wandb.init(
            project=self._settings.project,
            entity=self._settings.entity,
            group=self._settings.group or self._out.name,
            name=name,
            job_type=job_type,
            config=dict(config),
            dir=self._out,
            id=(run_id := secrets.token_hex(6)),
            mode="online" if self._settings.mode == "online" else "offline",
            reinit="create_new",
            settings=wandb.Settings(
                x_disable_stats=True,  # System statistics would ask a cloud metadata address.
                x_disable_meta=True,
                disable_git=True,
                console="off",
                silent=True,
                init_timeout=CONNECT_SECONDS,
                login_timeout=1,
            ),
        )
        self._ids[name] = run_id
        return run

    def _finish(self, run: Any, name: str, sent_key: list[str | None]) -> None:
        """W&B raises nothing when the server refuses a run's data. Only its log says so."""
        run.finish()
        for log in self._out.glob(f"wandb/*-{self._ids[name]}/logs/debug-internal.log"):
            if refused := re.search(r"filestream: fatal error: ([^\"]*)", log.read_text("utf-8")):
                raise RuntimeError(refused[1])
        write_whole(self._out / SENT, to_json([*self._sent(), sent_key]))

    def _sent(self) -> list[Any]:
        file = self._out / SENT
        return list(json.loads(file.read_bytes())) if file.exists() else []

    def _sent_key(self, name: str) -> list[str | None]:
        return [*self._settings.model_dump().values(), name]

    def _log(self, track: Track, final: bool) -> None:
        if track.name not in self._runs:
            if self._sent_key(track.name) in self._sent():
                return
            run = self._runs[track.name] = self._start(track.name, "method", track.config)
            if self._settings.mode == "online" and run.offline:
                raise RuntimeError("you are not logged in. Run `wandb login`")
        run, steps = self._runs[track.name], list(track.steps())
        # A round's model is measured during the next round, so the last row is not whole yet.
        ready = steps if final else steps[:-1]
        for step in ready[self._logged.get(track.name, 0) :]:
            run.log(step, step=step["round"])
            self._logged[track.name] = step["round"]
        if final:
            run.summary.update(track.summary())
            self._finish(self._runs.pop(track.name), track.name, self._sent_key(track.name))

    def _summarise(
        self,
        columns: Sequence[str],
        rows: Sequence[Row],
        figures: Sequence[Path],
        tracks: Sequence[Track],
    ) -> None:
        import wandb

        sent_key = self._sent_key(f"summary of {len(rows)} rows")
        if sent_key in self._sent():
            return
        run = self._start("summary", "summary", {})
        table = wandb.Table(
            list(columns), [[row.get(column) for column in columns] for row in rows]
        )
        images = {f"figures/{file.stem}": wandb.Image(str(file)) for file in figures}
        run.log({"results": table, **images, **dict(_overlaid(tracks))})
        self._finish(run, "summary", sent_key)
