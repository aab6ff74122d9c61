"""`Forgettable`, the public face of this package. docs/own-app.md describes it."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from logging import INFO, WARNING
from pathlib import Path
from typing import Any, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from clients.common.errors import InputError, quoted, quoted_list
from fugas_app.events import Relay, printable
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import are_equal, as_numpy, as_record, read_named
from fugas_app.forgettable.hooked_start import HOOKED, StartArguments
from fugas_app.forgettable.request import AppBackend
from fugas_app.forgettable.strategy_state import nested
from fugas_app.forgettable.training import new_manifest, train
from fugas_app.pipeline.honour import honour
from fugas_app.settings.job import Job, RequestSpec
from fugas_app.settings.keys import RecordSettings
from fugas_app.settings.loading import build_settings
from fugas_app.settings.name_checks import composed
from fugas_app.store.files import LOG, exclusive
from fugas_app.store.integrity import current_phase, require_up_to_date
from fugas_app.store.ledger import on_record, rounds_trained, telling_whether_recorded
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import find_manifest
from fugas_app.store.recovery import finish_interrupted
from fugas_app.store.signing import create_keys
from strategies import DEFAULT_METHOD, RETRAIN, UNDO
from strategies.core.central_dp import is_central_dp

_CENTRAL_DP = (
    "Forgettable cannot be used with central differential privacy. It stores each site's updates, "
    "which that wrapper gives noise only once they are averaged. LocalDpMod at the sites works."
)
_METHODS = (DEFAULT_METHOD, RETRAIN, UNDO)

Sites = str | int | Iterable[str | int]


def _names(sites: Any) -> tuple[str, ...]:
    listed = sites if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    return tuple(sorted({composed(str(site).strip()) for site in listed}))


def _require_flags(**flags: object) -> None:
    """A run config's "false" is true to Python, and would give a word that nobody gave."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InputError(f"{name} is True or False, not {value!r}.")


def _log(event: dict[str, Any]) -> None:
    if event["kind"] != "progress":
        log(WARNING if event["kind"] == "warning" else INFO, "%s", printable(event["text"]))


class Forgettable:
    """Wraps a strategy of Flower's Message API, so that a site can be forgotten later.

    The folder `out` keeps the model and the requests' receipts. With `sums`, it also keeps the sum
    of each site's updates, which `fugas-undo` needs. Every `ClientApp` needs `clients.site_mod`.
    """

    def __init__(self, strategy: Strategy, out: str | os.PathLike[str], sums: bool = False) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(
                f"Forgettable wraps an object of flwr.serverapp.strategy, not {strategy!r}. The "
                "strategies of flwr.server.strategy, and secure aggregation, belong to Flower's "
                "older API."
            )
        if any(is_central_dp(part) for _, part in nested(strategy)):
            raise InputError(_CENTRAL_DP)
        _require_flags(sums=sums)
        self.strategy, self._sums, self.out = strategy, sums, Path(out).expanduser().absolute()

    def __getattr__(self, name: str) -> Any:
        """Give the strategy's other attributes, so that code which uses them can stay as it is."""
        if name in HOOKED:
            raise AttributeError(
                f"Forgettable has no {name}, since it records only the rounds that start runs."
            )
        return getattr(object.__getattribute__(self, "strategy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("strategy", "_sums", "out") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.strategy, name, value)

    def summary(self) -> NoReturn:
        """Refuse to be wrapped in turn. A wrapper's `start` calls this before its first round."""
        raise InputError(f"Forgettable must be the outermost strategy. {_CENTRAL_DP}")

    def _require_known(self, keywords: Iterable[str]) -> None:
        """A request may never call `start`, so a misspelt keyword would go unnoticed."""
        for name in keywords:
            try:
                inspect.signature(self.strategy.start).bind_partial(**{name: None})
            except TypeError:
                kind = type(self.strategy).__name__
                raise InputError(f"neither forget nor {kind}.start takes {quoted(name)}.") from None

    def _found(self) -> Manifest | None:
        manifest = find_manifest(self.out, "federation")
        if manifest is not None and manifest.app is None:
            raise InputError(f"{self.out} was written by fugas train. Choose another out.")
        return manifest

    def _stored(self) -> Manifest:
        if (manifest := self._found()) is None:
            raise InputError(f"{self.out} holds no run. Give the out that start was given.")
        return manifest

    @contextmanager
    def _opened(self, grid: Grid, command: str) -> Iterator[AppRun]:
        self._found()  # Before the locks are written into a folder that is not ours.
        with exclusive(self.out):
            reporter, name = Relay(_log), type(self.strategy).__name__
            reporter.log_file = self.out / LOG
            reporter.log("start", f"Forgettable.{command}")
            if manifest := self._found():
                require_up_to_date(self.out, manifest)
                finish_interrupted(self.out, manifest, reporter.warn)
            manifest = manifest or new_manifest(self.strategy)
            assert manifest.app is not None
            if manifest.app.strategy != name and rounds_trained(self.out, manifest):
                raise InputError(
                    f"{self.out} was trained with {manifest.app.strategy}, not {name}. Wrap the "
                    "same kind of strategy, since a request may have to redo that training."
                )
            try:
                yield AppRun(self.strategy, grid, self.out, manifest, reporter)
            except Exception as error:
                reporter.log("error", str(error))
                raise

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        clean: bool = False,
        **more: Any,
    ) -> Result:
        """Train as the strategy's own `start` does, and return its result.

        Given the folder's current arrays, it trains for `num_rounds` more. Given any others, it
        goes on from the folder's model until that has had `num_rounds` in all. `clean` is your
        word that the first arrays never saw the sites' data, which a retraining needs.
        """
        _require_flags(clean=clean)
        if not isinstance(initial_arrays, ArrayRecord):
            raise InputError(f"start needs an ArrayRecord, not {type(initial_arrays).__name__}.")
        configs = (ConfigRecord() if c is None else c for c in (train_config, evaluate_config))
        arguments = StartArguments(timeout, next(configs), next(configs), evaluate_fn, more)
        with self._opened(grid, "start") as run:
            run.reporter.say(f"This training is recorded in {self.out}.")
            settings, record = run.manifest.settings, RecordSettings(sums=self._sums)
            run.manifest.settings = settings.model_copy(update={"record": record})
            result = train(run, as_numpy(initial_arrays), clean, num_rounds, arguments)
            create_keys(self.out)
            return result

    def current_arrays(self) -> ArrayRecord:
        """Read the model of the folder's last finished training or request."""
        return as_record(read_named(current_phase(self.out, self._stored()).model))

    def _job(self, sites: Any, without: Any, changes: dict[str, Any], **request: Any) -> Job:
        if not (names := _names(sites)):
            raise InputError("name the site to forget, by its client-id or partition-id.")
        settings = build_settings(None, changes, self._stored().settings.flat())
        target = RequestSpec(clients=names)
        return Job(
            command="forget", settings=settings, target=target, without=_names(without), **request
        )

    def forget(
        self,
        grid: Grid,
        sites: Sites,
        *,
        method: str | None = None,
        clean: bool = False,
        clean_arrays: ArrayRecord | None = None,
        without: Sites = (),
        keep_old: bool = False,
        until_forgotten: bool = False,
        reference: str | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        max_accuracy_drop: float = 0.05,
        wait: float = 120,
        timeout: float = 3600,
        **more: Any,
    ) -> ArrayRecord:
        """Remove one or several sites from the model, write the receipt, and return the new model.

        With no `method`, it retrains by `fast-retrain`. That needs first arrays that never saw the
        sites' data: those of `start`, if you say that they are `clean`, or else `clean_arrays`.
        """
        if method not in (None, *_METHODS):
            raise InputError(f"method is one of {quoted_list(_METHODS)}, not {quoted(method)}.")
        if not isinstance(clean_arrays, ArrayRecord | None):
            raise InputError(
                f"clean_arrays must be an ArrayRecord, not {type(clean_arrays).__name__}."
            )
        if not 0 <= max_accuracy_drop <= 1:
            raise InputError(
                f"max_accuracy_drop is a share from 0 to 1, such as 0.05, not {max_accuracy_drop}."
            )
        _require_flags(clean=clean, keep_old=keep_old, until_forgotten=until_forgotten)
        self._require_known(more)
        changes = {"audit.max-accuracy-drop": max_accuracy_drop, "federation.wait": max(wait, 1e-9)}
        if clean:
            changes["public-weights"] = True
        job = self._job(
            sites,
            without,
            changes,
            method=method,
            keep_old=keep_old,
            until_forgotten=until_forgotten,
            reference=None if reference is None else str(reference),
        )
        arguments = StartArguments(timeout, ConfigRecord(), ConfigRecord(), evaluate_fn, more)
        fresh = None if clean_arrays is None else as_numpy(clean_arrays)
        with (
            telling_whether_recorded(self.out, job),
            on_record(self.out, job) as (job, _),
            self._opened(grid, "forget") as app,
        ):
            backend = partial(AppBackend, app, arguments, fresh)
            closing = honour(job, self.out, app.reporter, backend)
            (app.reporter.warn if app.manifest.open_requests() else app.reporter.say)(closing)
            if fresh is not None and not are_equal(app.initial(), fresh):
                app.reporter.warn("clean_arrays were not used, since nothing was retrained.")
        return self.current_arrays()
