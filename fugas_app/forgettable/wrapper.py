"""`Forgettable`, the public face of this package. docs/own-app.md describes it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from logging import INFO, WARNING
from pathlib import Path
from typing import Any, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from clients.common.errors import InputError, quoted, quoted_list
from clients.protocol.instructions import Removal
from fugas_app.audit.receipt_text import describe
from fugas_app.errors import RunError
from fugas_app.events import Relay, printable
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import as_numpy, as_record, read_named
from fugas_app.forgettable.hooked_start import HOOKED, StartArguments
from fugas_app.forgettable.request import AppRequest, RequestOptions, has_work
from fugas_app.forgettable.strategy_state import nested
from fugas_app.forgettable.training import new_manifest, train
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.name_checks import composed, require_clients
from fugas_app.store.files import LOG, exclusive
from fugas_app.store.inbox import InboxRequest
from fugas_app.store.integrity import current_phase, require_up_to_date
from fugas_app.store.ledger import record_request, rounds_trained
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_file import find_manifest
from fugas_app.store.recovery import finish_interrupted
from fugas_app.store.signing import create_keys
from strategies import DEFAULT_METHOD, RETRAIN
from strategies.core.central_dp import is_central_dp

_CENTRAL_DP = (
    "Forgettable cannot be used with central differential privacy. It stores each site's updates, "
    "which that wrapper gives noise only once they are averaged. LocalDpMod at the sites works."
)


def _log(event: dict[str, Any]) -> None:
    log(WARNING if event["kind"] == "warning" else INFO, "%s", printable(event["text"]))


class Forgettable:
    """Wraps a strategy of Flower's Message API, so that a site can be forgotten later.

    The folder `out` keeps the model, the sum of each site's updates, and the requests' receipts.
    Every site's `ClientApp` needs `clients.site_mod`.
    """

    def __init__(self, strategy: Strategy, out: str | os.PathLike[str]) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(
                f"Forgettable wraps an object of flwr.serverapp.strategy, not {strategy!r}. The "
                "strategies of flwr.server.strategy, and secure aggregation, belong to Flower's "
                "older API."
            )
        if any(is_central_dp(part) for _, part in nested(strategy)):
            raise InputError(_CENTRAL_DP)
        self.strategy, self.out = strategy, Path(out).expanduser().absolute()

    def __getattr__(self, name: str) -> Any:
        """Give the strategy's other attributes, so that code which uses them can stay as it is."""
        if name in HOOKED:
            raise AttributeError(
                f"Forgettable has no {name}, since it records only the rounds that start runs."
            )
        return getattr(object.__getattribute__(self, "strategy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("strategy", "out") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.strategy, name, value)

    def summary(self) -> NoReturn:
        """Refuse to be wrapped in turn. A wrapper's `start` calls this before its first round."""
        raise InputError(f"Forgettable must be the outermost strategy. {_CENTRAL_DP}")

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
        **more: Any,
    ) -> Result:
        """Train as the strategy's own `start` does, and return its result.

        Given the folder's current arrays, it trains for `num_rounds` more. Given any others, it
        goes on from the folder's model until that has had `num_rounds` in all.
        """
        if not isinstance(initial_arrays, ArrayRecord):
            raise InputError(f"start needs an ArrayRecord, not {type(initial_arrays).__name__}.")
        configs = (ConfigRecord() if c is None else c for c in (train_config, evaluate_config))
        arguments = StartArguments(timeout, next(configs), next(configs), evaluate_fn, more)
        with self._opened(grid, "start") as run:
            run.reporter.say(f"What each site adds to the model is recorded in {self.out}.")
            result = train(run, as_numpy(initial_arrays), num_rounds, arguments)
            create_keys(self.out)
            return result

    def current_arrays(self) -> ArrayRecord:
        """Read the model of the folder's last finished training or request."""
        return as_record(read_named(current_phase(self.out, self._stored()).model))

    def _record(self, sites: Any, reference: str | None) -> tuple[InboxRequest, bool]:
        listed = sites if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
        names = tuple(sorted({composed(str(site).strip()) for site in listed}))
        if not names:
            raise InputError("name the site to forget, by its client-id or partition-id.")
        manifest = self._stored()
        require_clients([*names, *manifest.requested().clients], list(manifest.clients))
        target, removal = RequestSpec(clients=names), Removal(clients=names)
        return record_request(self.out, manifest, target, removal, reference)

    def forget(
        self,
        grid: Grid,
        sites: str | int | Iterable[str | int],
        *,
        method: str | None = None,
        reference: str | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        max_accuracy_drop: float = 0.05,
        wait: float = 120,
        timeout: float = 3600,
        **more: Any,
    ) -> ArrayRecord:
        """Remove one or several sites from the model, write the receipt, and return the new model.

        With no `method`, it takes the sites' sums back, and retrains if it cannot or if the audit
        then sees their data or harm. The remaining sites have `wait` seconds to connect.
        """
        if method not in (None, DEFAULT_METHOD, RETRAIN):
            raise InputError(f'method is "{DEFAULT_METHOD}" or "{RETRAIN}", not {quoted(method)}.')
        if not 0 <= max_accuracy_drop <= 1:
            raise InputError(
                f"max_accuracy_drop is a share from 0 to 1, such as 0.05, not {max_accuracy_drop}."
            )
        asked, is_new = self._record(sites, None if reference is None else str(reference))
        options = RequestOptions(method, max_accuracy_drop, wait, timeout, evaluate_fn, more)
        try:
            with self._opened(grid, "forget") as run:
                if has_work(run, asked, method):
                    self._honour(run, asked, options)
                else:
                    if is_new and not reference:
                        asked.path(self.out).unlink()
                    run.reporter.say(f"Site {quoted_list(asked.removal.clients)} has left already.")
        except (InputError, RunError) as error:
            raise type(error)(
                f"{error} The request is on record, and the site is not asked to train again. "
                "Call forget again to honour it."
            ) from None
        return self.current_arrays()

    def _honour(self, run: AppRun, asked: InboxRequest, options: RequestOptions) -> None:
        if not run.manifest.trainings[-1].done:
            raise RunError(
                f"the training in {self.out} is unfinished. Call start again, with num_rounds="
                f"{rounds_trained(self.out, run.manifest)} to end it where it stands."
            )
        run.require_strategy_free_of(run.barred())
        receipt = AppRequest(run, asked, options).honour()
        if receipt["status"] != "done":
            raise RunError(f"the new model was not adopted. {receipt['audit'][-1]['reason']}")
        file = self.out / run.manifest.ledger[-1].receipt_file
        again = "Call forget again with no method, and the model is retrained."
        run.reporter.say(describe(receipt, file, again))
