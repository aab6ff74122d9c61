"""Let our strategies run in a user's app, through the app's own strategy and train handler."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.common import Code, FitIns, FitRes, Parameters, Status, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager, SimpleClientManager
from flwr.serverapp.strategy import FedAdagrad, FedAdam, FedAvg, FedAvgM, FedYogi

from clients.common.errors import quoted
from clients.protocol.instructions import FIT, FitOrder, FitReport, Profile
from clients.protocol.problems import NO_CLASS
from clients.protocol.run_setup import HandshakeReply
from fugas_app.errors import RunError, absence_error
from fugas_app.federation.admission import Member
from fugas_app.forgettable.app_run import WITHOUT, AppRun
from fugas_app.forgettable.arrays import Arrays, as_numpy, as_record, unnamed_statistics
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.older_api import OlderStrategy
from fugas_app.forgettable.recorded_phase import RoundReplies
from fugas_app.forgettable.strategy_reset import has_own_vector
from fugas_app.forgettable.strategy_state import set_attributes
from fugas_app.forgettable.training import last_settings
from fugas_app.rounds.loop import Fits, Replies
from strategies.core.base import UnlearningStrategy
from strategies.core.quorum import ClientError
from strategies.core.replies import views
from strategies.core.updates import Weights

_EVERYONE = "the app's strategy"
_COARSEST = 1e-4
_OPTIMIZED_MEANS = {kind.aggregate_train for kind in (FedAvgM, FedAdam, FedYogi, FedAdagrad)}


class PairedStateError(Exception):
    """The strategy and the sites keep state that belongs together, such as control variates."""


def require_whole_round(has_model: bool, missing: dict[str, str]) -> None:
    """Stop a retraining at a round that a retained site has missed, or that gave no model."""
    if missing:
        raise absence_error(missing, WITHOUT)
    if not has_model:
        raise RunError("the strategy gave no model. Does it need more sites than are left?")


def _quantum(mean: Weights) -> float:
    """Secure aggregation rounds each site's weights, so the mean's values are whole steps apart."""
    some = np.unique(np.concatenate([array.ravel()[:10_000] for array in mean]))
    return float(np.diff(some).min(initial=_COARSEST))


class AppSites:
    """Each round, the app's strategy chooses and configures the sites, with its state cleared.

    A retraining, which has an `error_of`, is configured as the training's first rounds were. Our
    strategy then sees only the app's own aggregate, so that a rule such as the median stays in
    force. Other rounds are configured as the training's last, and it sees each site's reply.
    """

    def __init__(
        self,
        run: AppRun,
        arguments: StartArguments,
        start: Arrays,
        error_of: Callable[[Arrays], float | None] | None = None,
    ) -> None:
        self._run, self._arguments, self._error_of = run, arguments, error_of
        self._anew, self._first = error_of is not None, start
        self._others = [name for name in start if name not in run.summed.shapes]
        self.layers = (*run.summed.shapes, *self._others)
        stepped = run.summed.shapes.keys() - (unnamed_statistics(start) if self._anew else set())
        self.trainable = tuple(True if name in stepped else None for name in self.layers)
        # Taking back a sum would move even an array that no site trains, by the weight decay.
        first = {} if self._anew else run.initial()
        self._idle = {
            name: start[name]
            for name in first.keys() & stepped
            if np.allclose(start[name], first[name], rtol=1e-5, atol=0)
        }
        self.start = self.weights(start)
        self._messages: list[Message] = []
        self._number = run.last_round()

    def weights(self, arrays: Arrays) -> Weights:
        """Put a model into the form that our strategies work on."""
        others = (np.asarray(arrays[name], self._first[name].dtype) for name in self._others)
        return [*self._run.summed.layers(arrays), *others]

    def arrays(self, parameters: Parameters) -> Arrays:
        """Put one of our strategies' models back into the app's form."""
        weights, count = views(parameters), len(self._run.summed.shapes)
        vector = np.concatenate([layer.ravel() for layer in weights[:count]])
        others = dict(zip(self._others, weights[count:], strict=True))
        return self._run.summed.with_vector({**self._first, **others}, vector) | self._idle

    def gather(self, number: int, parameters: Parameters) -> ClientManager:
        """Have the app's strategy configure a round, and stand in for the sites that it chose."""
        run, config = self._run, copy.deepcopy(self._arguments.train_config)
        arrays = self.arrays(parameters)
        # Clearing only the strategy's half before each round would break such a method.
        if self._anew and has_own_vector(run.strategy, arrays) and run.grid.keeps_state():
            raise PairedStateError
        run.await_round(number, arrays)
        run.reset_strategy(arrays, self._first if self._anew else None)
        if self._anew:
            self._number = number
        else:
            settings = last_settings(run)
            set_attributes(run.strategy, settings["strategy"])
            config.update(settings["train"])
        record = as_record(arrays)
        with run.choosing_sites():
            self._messages = list(
                run.strategy.configure_train(self._number, record, config, run.grid)
            )
        chosen = {run.grid.sites[message.metadata.dst_node_id].site for message in self._messages}
        manager = SimpleClientManager()
        for site in [_EVERYONE] if self._anew else chosen:
            known = run.manifest.clients.get(site)
            profile = Profile(client=site, keep=(known and known.classes) or {NO_CLASS: 1})
            manager.register(Member(HandshakeReply(profile=profile), 0))
        return manager

    def _aggregate(self, received: list[Message], sent: Arrays) -> Arrays | None:
        strategy: Any = self._run.strategy
        aggregate = strategy.aggregate_train
        if isinstance(strategy, OlderStrategy):  # Our step replaces that of Flower's optimizers.
            aggregate = strategy.plain_mean
        elif type(strategy).aggregate_train in _OPTIMIZED_MEANS:
            aggregate = FedAvg(weighted_by_key=self._run.weight_key).aggregate_train
        if (arrays := aggregate(self._number, received)[0]) is None:
            return None
        if self._run.summed.mismatch(mean := as_numpy(arrays)):
            return mean
        # Averaging rounds a weight that no site has moved, and our step would lengthen that.
        places, names = max(4, 2 * math.sqrt(len(received))), self._run.summed.shapes
        noise = 0.0
        if any(site.is_masked for site in self._run.grid.sites.values()):
            noise = 0.75 * math.sqrt(len(received)) * _quantum([mean[name] for name in names])
        for name in names:
            moved = np.abs(mean[name] - sent[name])
            is_idle = np.sqrt(np.mean(moved**2)) < noise
            is_rounding = moved <= places * np.spacing(np.abs(sent[name]))
            mean[name] = np.where(is_idle | is_rounding, sent[name], mean[name])
        return mean

    def _reply(self, member: Member, fit: FitIns, arrays: Arrays, loss: float) -> FitRes:
        slot = FitOrder.model_validate_json(str(fit.config[FIT])).slot
        report = FitReport(slot=slot, loss=loss, processed=0, seconds=0, trainable=self.trainable)
        trained, count = ndarrays_to_parameters(self.weights(arrays)), member.profile.count("keep")
        return FitRes(Status(Code.OK, ""), trained, count, {FIT: report.model_dump_json()})

    def fit(
        self, strategy: UnlearningStrategy, fits: Fits, parameters: Parameters, measure: bool
    ) -> Replies:
        """Send the app's own messages, and hand their replies to our strategy as its clients'."""
        if not fits:
            return Replies()
        run, found = self._run, RoundReplies()
        found.expect(run, self._messages)
        received = run.grid.send_and_receive(self._messages, timeout=self._arguments.timeout)
        found.take_in(run, received)
        models, loss, replies = found.arrays, 0.0, Replies(notes=found.row(self._first))
        if self._anew:
            mean = None if found.missing else self._aggregate(received, self.arrays(parameters))
            require_whole_round(mean is not None, found.missing)
            models, loss = {_EVERYONE: mean or {}}, found.mean_loss()
        missing = dict.fromkeys(() if self._anew else sorted(run.absent()), "it is not connected")
        for member, fit in fits:
            if (site := member.client) not in models:
                missing[site] = found.missing.get(site, "it did not answer")
            elif name := run.summed.mismatch(models[site]):
                missing[site] = f"its array {quoted(name)} has another shape"
            else:
                replies.results.append((member, self._reply(member, fit, models[site], loss)))
        replies.failures = [ClientError(site, reason) for site, reason in missing.items()]
        replies.notes |= {"missing": missing} if missing else {}
        return replies

    def held_out_error(self, parameters: Parameters) -> float | None:
        """Ask the app's evaluate handlers for a model's error."""
        return self._error_of(self.arrays(parameters)) if self._error_of else None
