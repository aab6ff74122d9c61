"""What `Forgettable` makes of a strategy of `flwr.server.strategy`: another such strategy."""

import inspect
import threading
import traceback
from collections.abc import Callable
from logging import WARNING
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import GetParametersIns, Parameters, log, ndarrays_to_parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server import ClientManager, LegacyContext, Server
from flwr.server.strategy import Strategy
from flwr.supercore.task_identity import TaskIdentity

from clients.common.errors import InputError, quoted
from fugas_app.errors import RunError
from fugas_app.forgettable.arrays import as_numpy, as_record, read_named
from fugas_app.forgettable.older_api import OlderStrategy, ProxyGrid, Ready, as_parameters, node_of
from fugas_app.forgettable.wrapper import OUTERMOST, Forgettable, Wrapper, site_names
from fugas_app.store.manifest_file import find_manifest
from fugas_app.store.phase import INITIAL
from strategies.core.central_dp import has_central_dp_caller

_UNFINISHED = (
    "Flower's last round is over, and the request is still open. Run the app again to go on. "
    "Rounds that secure aggregation has halted, as for too few sites, do not count."
)
_AT_WORK: dict[Path, "_Turns"] = {}
"""By folder. If Flower's loop has raised an error, its thread still waits, and holds the lock."""


class _Stopped(BaseException):
    """Ends the thread's work where it stands, as a kill would."""


class _Turns:
    """Runs `work` on a thread, but never at the same time as the caller."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._to_work, self._to_caller = SimpleQueue[Any](), SimpleQueue[Any]()
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], Any]) -> None:
        try:
            self._receive()
            self._to_caller.put(work())
        except BaseException as error:
            self._to_caller.put(error)

    def _receive(self) -> Any:
        if isinstance(value := self._to_work.get(), _Stopped):
            raise value
        return value

    def pause(self, value: Any) -> Any:
        """On the thread: make `resume` return this value, and wait for the next."""
        self._to_caller.put(value)
        return self._receive()

    def resume(self, value: Any = None) -> Any:
        """Let the work go on until it pauses or ends. Returns its value, or raises its error."""
        self._to_work.put(value)
        if isinstance(found := self._to_caller.get(), BaseException):
            raise found
        return found

    def stop(self, patience: float = 60) -> None:
        """End the work at its next pause."""
        self._to_work.put(_Stopped())
        self._thread.join(patience)


def _flowers_rounds() -> int | None:
    """Flower does not tell a strategy which round is the last, so this asks the callers."""
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_locals
        if isinstance(names.get("self"), Server) and "num_rounds" in names:
            return int(names["num_rounds"])
        if isinstance(context := names.get("context"), LegacyContext):
            return context.config.num_rounds
    return None


def _as_record(model: Any, name: str) -> ArrayRecord | None:
    if isinstance(model, ArrayRecord):
        model = as_parameters(model)
    elif isinstance(model, list | tuple) and all(
        isinstance(a, np.ndarray | np.generic) for a in model
    ):
        model = ndarrays_to_parameters(list(model))
    if model is None:
        return None
    if not (isinstance(model, Parameters) and model.tensor_type == "numpy.ndarray"):
        raise InputError(f"{name} must be a list of NumPy arrays, or Parameters made of such.")
    return as_record(as_numpy(compat.parameters_to_arrayrecord(model, keep_input=True)))


class OlderForgettable(Wrapper, Strategy):
    """Trains as `strategy` does or, given a request, retrains in the rounds of Flower's loop.

    The request is `forget`, with the keywords of `Forgettable.forget`.
    """

    _WITHHELD = dict.fromkeys(("start", "forget"), " on the older API. Pass it forget=")
    _last = _played = 0
    _turns = _adapter = _step = cast(Any, None)
    """The last is what the thread gave: `Ready`, a round's instructions, or the final arrays."""

    def __init__(
        self, strategy: Strategy, out: Any, sums: bool = False, forget: Any = None, **request: Any
    ) -> None:
        if sums:
            raise InputError("sums=True, for fugas-undo, needs a strategy of the Message API.")
        known = inspect.signature(Forgettable.forget).parameters.keys() - {"grid", "sites", "more"}
        if unknown := request.keys() - known:
            raise InputError(f"Forgettable takes no {quoted(min(unknown))}.")
        for name in request.keys() & {"model", "clean_arrays"}:
            request[name] = _as_record(request[name], name)
        leaving, out = site_names(() if forget in (None, "") else forget), Path(out).expanduser()
        if (trains := not (leaving or request.get("people"))) and request.get("model"):
            raise InputError("model= goes with a request. Name the site, with forget=.")
        vars(self).update(strategy=strategy, out=out.absolute())
        vars(self).update(_leaving=leaving, _request=request, _trains=trains)

    def _work(self, manager: ClientManager, rounds: int | None) -> ArrayRecord:
        grid: Any = ProxyGrid(manager, self._turns.pause)
        kind = type(type(self.strategy).__name__, (OlderStrategy,), {})  # Receipts give its name.
        self._adapter = kind(self.strategy, grid)
        wrapped, request = Forgettable(self._adapter, self.out), dict(self._request)
        manifest, timeout = find_manifest(self.out, "federation"), request.get("timeout", 3600)
        given = _as_record(self.strategy.initialize_parameters(manager), "initial_parameters")
        if self._trains:
            if not (rounds := rounds or request.get("num_rounds")):
                raise InputError("outside Flower's own loops, Forgettable needs num_rounds=.")
            if given is None and manifest and manifest.hashes:
                given = as_record(read_named(manifest.start_file(self.out, INITIAL)))
                request["clean"] = False
            elif given is None:  # As Flower does.
                asked = manager.sample(1)[0].get_parameters(GetParametersIns({}), timeout, 0)
                given = _as_record(asked.parameters, "a client's get_parameters")
            if not given:
                raise RunError("neither the strategy nor a client gave initial parameters.")
            wrapped.start(grid, given, rounds, timeout, clean=request.get("clean", False))
            return wrapped.current_arrays()
        if request.get("clean") is True and given and not request.get("clean_arrays"):
            # An app draws these anew in each run, so a request resumes with its earlier ones.
            begun = [r for r in manifest.ledger if r.status == "pending"] if manifest else []
            files = [f for r in begun if (f := self.out / r.folder / INITIAL).exists()]
            request["clean_arrays"] = as_record(read_named(files[0])) if files else given
            request["clean"] = False
        if request.get("model"):
            request.setdefault("num_rounds", rounds)
        request.setdefault("evaluate_fn", self._adapter.evaluate)
        return wrapped.forget(grid, self._leaving, **request)

    def _model(self) -> Parameters:
        step = self._step
        return as_parameters(as_record(step.arrays) if isinstance(step, Ready) else step)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        if has_central_dp_caller():
            raise InputError(OUTERMOST)
        if TaskIdentity._run_id is None:  # `start_server` sets none, and a `Message` needs one.
            TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        if earlier := _AT_WORK.pop(self.out, None):
            earlier.stop()
        rounds = _flowers_rounds()
        self._last, self._played = rounds or self._request.get("num_rounds", 0) * self._trains, 0
        self._turns = _AT_WORK[self.out] = _Turns(lambda: self._work(client_manager, rounds))
        self._step = self._turns.resume()
        return self._model()

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Any:
        # A training that is resumed passes over the rounds that it has stored.
        if isinstance(step := self._step, Ready) and not (
            self._trains and server_round < step.number
        ):
            self._step = self._turns.resume()
        if not isinstance(self._step, list):
            return []
        self._played = server_round
        return self._step

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        self._step = self._turns.resume((results, failures))
        return self._model(), self._adapter.metrics

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        """Flower calls this after every round, even one that secure aggregation has halted."""
        if isinstance(self._step, list) and self._trains:  # A request tries such a round again.
            self._step = self._turns.resume(([], []))
        if 0 < self._last == server_round and not isinstance(self._step, ArrayRecord):
            self._turns.stop()
            log(WARNING, "%s", _UNFINISHED)
        is_new = server_round in (0, self._played, self._last)
        return self.strategy.evaluate(server_round, parameters) if is_new else None

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Any:
        """A request scores its models itself, so Flower need only evaluate the last."""
        is_due = self._trains and server_round == self._played
        is_over = server_round == self._last and isinstance(self._step, ArrayRecord)
        if not (self._played and (is_due or is_over)):
            return []
        shown = self._adapter.shown
        with self._adapter.choosing_sites():
            asked = self.strategy.configure_evaluate(server_round, parameters, shown)
        nodes = set(map(node_of, shown.all().values()))
        return [(client, question) for client, question in asked if node_of(client) in nodes]

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        return self.strategy.aggregate_evaluate(server_round, results, failures)
