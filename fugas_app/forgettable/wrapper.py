"""`Forgettable`, the public face of this package. docs/own-app.md describes it."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from logging import INFO, WARNING
from pathlib import Path
from typing import Any, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import log
from flwr.server.strategy import Strategy as OlderApiStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from clients.common.errors import InputError, quoted, quoted_list, raise_all
from fugas_app.events import Relay, printable
from fugas_app.forgettable.app_audit import SITE_SCORES
from fugas_app.forgettable.app_run import AppRun, state_order
from fugas_app.forgettable.arrays import Arrays, are_equal, as_numpy, as_record, read_named
from fugas_app.forgettable.hooked_start import HOOKED, StartArguments
from fugas_app.forgettable.people import look_up, record_people
from fugas_app.forgettable.request import AppBackend
from fugas_app.forgettable.strategy_state import central_dp
from fugas_app.forgettable.trained_model import enter_model
from fugas_app.forgettable.training import new_manifest, train
from fugas_app.pipeline.honour import honour
from fugas_app.report.wandb_logging import log_to_open_run
from fugas_app.settings.job import Job, RequestSpec
from fugas_app.settings.keys import RecordSettings
from fugas_app.settings.loading import build_settings
from fugas_app.settings.name_checks import composed, require_clients
from fugas_app.settings.people_list import People, named_in
from fugas_app.store.files import LOG, exclusive
from fugas_app.store.integrity import current_phase, read_receipt, require_up_to_date
from fugas_app.store.ledger import on_record, rounds_trained, telling_whether_recorded
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import find_manifest
from fugas_app.store.phase import STAGES, PhaseFolder
from fugas_app.store.recovery import finish_interrupted
from fugas_app.store.signing import create_keys
from strategies import DEFAULT_METHOD, RETRAIN, UNDO

OUTERMOST = (
    "Forgettable must be the outermost strategy, or it would store models without their noise. "
    "Wrap a wrapper for differential privacy in Forgettable, and not the other way round."
)
_METHODS = (DEFAULT_METHOD, RETRAIN, UNDO)

Sites = str | int | Iterable[str | int]


def site_names(sites: Any) -> tuple[str, ...]:
    """Read one id or several, as the sites themselves spell them."""
    listed = sites if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    return tuple(sorted({composed(str(site).strip()) for site in listed}))


def _require_flags(**flags: object) -> None:
    """A run config's "false" is true to Python, and would give a word that nobody gave."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InputError(f"{name} is True or False, not {value!r}.")


def _found(out: Path) -> Manifest | None:
    manifest = find_manifest(out, "federation")
    if manifest is not None and manifest.app is None:
        raise InputError(f"{out} was written by fugas train. Choose another out.")
    return manifest


def _stored(out: Path) -> Manifest:
    if (manifest := _found(out)) is None:
        raise InputError(
            f"{out} holds no run. Give the out that start was given. For a model that was trained "
            "without FUGAS, pass model=, clean_arrays= and num_rounds=."
        )
    return manifest


def _arrays(name: str, record: object) -> Arrays | None:
    if not isinstance(record, ArrayRecord | None):
        raise InputError(f"{name} must be an ArrayRecord, not {type(record).__name__}.")
    return None if record is None else as_numpy(record)


def _settle_state(app: AppRun) -> None:
    """Have the sites keep the current model's state. Any that miss this are told next time."""
    with suppress(Exception):
        if (order := state_order(_stored(app.out))) != app.grid.order:
            app.grid.tell(order)


def _log(event: dict[str, Any]) -> None:
    if event["kind"] != "progress":
        log(WARNING if event["kind"] == "warning" else INFO, "%s", printable(event["text"]))


class Wrapper:
    """Passes on the strategy's other attributes, so that code which uses them can stay as it is."""

    strategy: Any
    out: Path
    _WITHHELD: Mapping[str, str]
    """The attributes that are not passed on, and why."""

    def __getattr__(self, name: str) -> Any:
        if name in self._WITHHELD:
            raise AttributeError(f"Forgettable has no {name}{self._WITHHELD[name]}.")
        return getattr(object.__getattribute__(self, "strategy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or hasattr(type(self), name)
        (super().__setattr__ if is_own else self.strategy.__setattr__)(name, value)

    def current_arrays(self) -> ArrayRecord:
        """Read the model of the folder's last finished training or request."""
        return as_record(read_named(current_phase(self.out, _stored(self.out)).model))


class Forgettable(Wrapper):
    """Wraps a Flower strategy, so that a site can be forgotten, and a receipt says so.

    The folder `out` keeps the model and the requests' receipts. With `sums`, it also keeps the sum
    of each site's updates, which `fugas-undo` needs. Every `ClientApp` needs `clients.site_mod`.

    Given a strategy of the older `flwr.server.strategy`, the result is such a strategy too. It
    takes a request here: as `forget=`, with the keywords of the method of that name.
    """

    _WITHHELD = dict.fromkeys(HOOKED, ", since it records only the rounds that start runs")

    def __new__(cls, strategy: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(strategy, OlderApiStrategy):
            return super().__new__(cls)
        from fugas_app.forgettable.older_wrapper import OlderForgettable

        return OlderForgettable(strategy, *arguments, **keywords)

    def __init__(
        self, strategy: Any, out: str | os.PathLike[str], sums: bool = False, **request: Any
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(f"Forgettable wraps an object of a Flower strategy, not {strategy!r}.")
        if request:
            raise InputError(f"on the Message API, {quoted(min(request))} goes to start or forget.")
        _require_flags(sums=sums)
        if sums and central_dp(strategy):
            raise InputError(
                "sums=True would store each site's updates, which central differential privacy "
                "gives noise only once they are averaged. Leave it out."
            )
        vars(self).update(strategy=strategy, out=Path(out).expanduser().absolute(), _sums=sums)

    def summary(self) -> NoReturn:
        """Refuse to be wrapped in turn. A wrapper's `start` calls this before its first round."""
        raise InputError(OUTERMOST)

    def _require_known(self, keywords: Iterable[str]) -> None:
        """A request may never call `start`, so a misspelt keyword would go unnoticed."""
        for name in keywords:
            try:
                inspect.signature(self.strategy.start).bind_partial(**{name: None})
            except TypeError:
                kind = type(self.strategy).__name__
                raise InputError(f"neither forget nor {kind}.start takes {quoted(name)}.") from None

    @contextmanager
    def _opened(self, grid: Grid, command: str, timeout: float) -> Iterator[AppRun]:
        _found(self.out)  # Before the locks are written into a folder that is not ours.
        with exclusive(self.out):
            reporter, name = Relay(_log), type(self.strategy).__name__
            reporter.log_file = self.out / LOG
            reporter.log("start", f"Forgettable.{command}")
            if manifest := _found(self.out):
                require_up_to_date(self.out, manifest)
                finish_interrupted(self.out, manifest, reporter.warn)
            manifest = manifest or new_manifest(self.strategy)
            run = AppRun(self.strategy, grid, self.out, manifest, reporter, timeout)
            if run.record.strategy != name and rounds_trained(self.out, manifest):
                raise InputError(
                    f"{self.out} was trained with {run.record.strategy}, not {name}. Wrap the "
                    "same kind of strategy, since a request may have to redo that training."
                )
            try:
                yield run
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
        arguments = StartArguments.of(timeout, train_config, evaluate_config, evaluate_fn, more)
        with self._opened(grid, "start", timeout) as run:
            run.reporter.say(f"This training is recorded in {self.out}.")
            settings, record = run.manifest.settings, RecordSettings(sums=self._sums)
            run.manifest.settings = settings.model_copy(update={"record": record})
            result = train(run, as_numpy(initial_arrays), clean, num_rounds, arguments)
            create_keys(self.out)
            return result

    def forget(
        self,
        grid: Grid,
        sites: Sites = (),
        *,
        people: People = (),
        shared_ids: bool = False,
        confirm_absent: Sites = (),
        model: ArrayRecord | None = None,
        num_rounds: int | None = None,
        retained: Sites = (),
        method: str | None = None,
        clean: bool = False,
        clean_arrays: ArrayRecord | None = None,
        without: Sites = (),
        keep_old: bool = False,
        until_forgotten: bool = False,
        reference: str | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        max_accuracy_drop: float = 0.05,
        wait: float = 120,
        timeout: float = 3600,
        **more: Any,
    ) -> ArrayRecord:
        """Remove sites or `people` from the model, write certificates, and return the new model.

        With no `method`, it retrains by `fast-retrain`. That needs first arrays that never saw the
        sites' data: those of `start`, if you say that they are `clean`, or else `clean_arrays`.
        A `model` that was trained without this class, for `num_rounds`, begins a new folder.
        """
        if method not in (None, *_METHODS):
            raise InputError(f"method is one of {quoted_list(_METHODS)}, not {quoted(method)}.")
        if not 0 <= max_accuracy_drop <= 1:
            raise InputError(
                f"max_accuracy_drop is a share from 0 to 1, such as 0.05, not {max_accuracy_drop}."
            )
        _require_flags(
            clean=clean, keep_old=keep_old, until_forgotten=until_forgotten, shared_ids=shared_ids
        )
        self._require_known(more)
        leaving, staying = site_names(sites), site_names(retained)
        reference = None if reference is None else str(reference)
        named = named_in(people, reference)
        is_open = (found := _found(self.out)) and found.open_requests()
        if not all(leaving) or not (leaving or named or is_open):
            raise InputError("name the site to forget, by its client-id or partition-id.")
        if method == UNDO and (named or not leaving):
            raise InputError(f"{UNDO} takes back whole sites. For people, name no method.")
        if both := set(leaving) & set(staying):
            raise InputError(f"site {quoted_list(both)} is both to be forgotten and retained.")
        fresh, old = _arrays("clean_arrays", clean_arrays), _arrays("model", model)
        if old is None and num_rounds is not None:
            raise InputError("num_rounds goes with model=. A recorded training has its own.")
        arguments = StartArguments.of(timeout, train_config, evaluate_config, evaluate_fn, more)
        changes = {"audit.max-accuracy-drop": max_accuracy_drop, "federation.wait": max(wait, 1e-9)}
        with ExitStack() as stack:
            app, refusals = None, list[str]()
            if old is not None:
                app = stack.enter_context(self._opened(grid, "forget", timeout))
                enter_model(app, old, fresh, num_rounds, arguments, leaving, staying, wait)
            if named:
                _stored(self.out)
                app = app or stack.enter_context(self._opened(grid, "forget", timeout))
                app.await_sites(False, wait, but=(*leaving, *site_names(without)))
                confirmed = site_names(confirm_absent)
                is_any, refusals = record_people(app, named, confirmed, shared_ids, arguments)
                if not (leaving or is_any):
                    stack.close()  # Or the error, with its ids, would go into the folder's log.
                    raise_all(refusals)
            manifest = _stored(self.out)
            require_clients(staying, list(manifest.clients), keep_one=False)
            unlisted = {s for s, record in manifest.clients.items() if staying and record.classes}
            unlisted -= {*staying, *leaving, *manifest.requested().clients}
            changes |= {"public-weights": True} if clean else {}
            job = Job(
                command="forget",
                settings=build_settings(None, changes, manifest.settings.flat()),
                target=RequestSpec(clients=leaving),
                without=site_names([*site_names(without), *unlisted]),
                method=method,
                keep_old=keep_old,
                until_forgotten=until_forgotten,
                reference=reference if leaving else None,
            )
            stack.enter_context(telling_whether_recorded(self.out, job))
            job, _ = stack.enter_context(on_record(self.out, job))
            app = app or stack.enter_context(self._opened(grid, "forget", timeout))
            try:
                if not named:
                    look_up(app, arguments)
                _honour(app, job, arguments, fresh)
            except Exception:
                for refusal in refusals:
                    log(WARNING, "%s", refusal)
                raise
        raise_all(refusals)
        return self.current_arrays()


def _honour(app: AppRun, job: Job, arguments: StartArguments, fresh: Arrays | None) -> None:
    closed = sum(request.closed for request in app.manifest.ledger)
    try:
        closing = honour(job, app.out, app.reporter, partial(AppBackend, app, arguments, fresh))
    except Exception:
        _settle_state(app)
        raise
    _settle_state(app)
    for file in app.out.rglob(SITE_SCORES):  # Those of an old model hold a leaver's too.
        if file.parent != app.out / str(app.manifest.current):
            file.unlink()
    (app.reporter.warn if app.manifest.open_requests() else app.reporter.say)(closing)
    if fresh is not None and not are_equal(app.initial(), fresh):
        app.reporter.warn("clean_arrays were not used, since nothing was retrained.")
    for request in [request for request in app.manifest.ledger if request.closed][closed:]:
        phase = PhaseFolder(app.out / request.folder / STAGES[0])
        log_to_open_run(phase.rows(), read_receipt(app.out, request), app.reporter.warn)
