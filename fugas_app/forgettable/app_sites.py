"""Let our strategies run in a user's app, through the app's own strategy and train handler."""

import copy
from collections.abc import Callable

import numpy as np
from flwr.app import Message
from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager, SimpleClientManager
from flwr.serverapp.strategy import FedAvg, FedAvgM
from flwr.serverapp.strategy.fedopt import FedOpt

from clients.common.errors import quoted
from clients.protocol.instructions import FIT, FitOrder, FitReport, Profile
from clients.protocol.problems import NO_CLASS
from clients.protocol.run_setup import HandshakeReply
from fugas_app.errors import RunError, absence_error
from fugas_app.federation.admission import Member
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import Arrays, as_numpy, as_record
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.recorded_phase import RoundReplies
from fugas_app.forgettable.strategy_state import set_attributes
from fugas_app.forgettable.training import last_settings
from fugas_app.rounds.loop import Fits, Replies
from strategies.core.base import UnlearningStrategy
from strategies.core.quorum import ClientError
from strategies.core.replies import views
from strategies.core.updates import Weights

WITHOUT = "without=[its id]"
_EVERYONE = "the app's strategy"


def require_whole_round(has_model: bool, missing: dict[str, str]) -> None:
    """Stop a retraining at a round that a retained site has missed, or that gave no model."""
    if missing:
        raise absence_error(missing, WITHOUT)
    if not has_model:
        raise RunError("the strategy gave no model. Does it need more sites than are left?")


class AppSites:
    """Each round, the app's strategy chooses and configures the sites, with its state cleared.

    With `anew`, the rounds are configured as the training's first ones, and our strategy sees only
    the app's own aggregate, so that a rule such as the median stays in force. Otherwise they are
    configured as the training's `last_round`, and it sees each site's reply.
    """

    def __init__(
        self,
        run: AppRun,
        arguments: StartArguments,
        start: Arrays,
        error_of: Callable[[Arrays], float | None],
        anew: bool,
        last_round: int,
    ) -> None:
        self._run, self._arguments, self._error_of = run, arguments, error_of
        self._anew, self._last_round, self._latest = anew, last_round, start
        self._others = [name for name in start if name not in run.summed.shapes]
        self.layers = (*run.summed.shapes, *self._others)
        self.trainable = tuple(True if name in run.summed.shapes else None for name in self.layers)
        self._messages: list[Message] = []
        self._number = 0

    def weights(self, arrays: Arrays) -> Weights:
        """Put a model into the form that our strategies work on."""
        others = (np.asarray(arrays[name], self._latest[name].dtype) for name in self._others)
        return [*self._run.summed.layers(arrays), *others]

    def arrays(self, parameters: Parameters) -> Arrays:
        """Put one of our strategies' models back into the app's form."""
        weights, count = views(parameters), len(self._run.summed.shapes)
        vector = np.concatenate([layer.ravel() for layer in weights[:count]])
        others = dict(zip(self._others, weights[count:], strict=True))
        return self._run.summed.with_vector({**self._latest, **others}, vector)

    def gather(self, number: int, parameters: Parameters) -> ClientManager:
        """Have the app's strategy configure a round, and stand in for the sites that it chose."""
        run, config = self._run, copy.deepcopy(self._arguments.train_config)
        run.reset_strategy()
        self._number, self._latest = (
            number if self._anew else self._last_round,
            self.arrays(parameters),
        )
        if not self._anew:
            settings = last_settings(run)
            set_attributes(run.strategy, settings["strategy"])
            config.update(settings["train"])
        record = as_record(self._latest)
        with run.without_waiting_for_leavers():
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

    def _aggregate(self, received: list[Message]) -> Arrays | None:
        strategy = self._run.strategy
        if isinstance(strategy, FedOpt | FedAvgM):  # Our step takes the place of its optimizer's.
            strategy = FedAvg(weighted_by_key=self._run.weight_key)
        arrays = strategy.aggregate_train(self._number, received)[0]
        return None if arrays is None else as_numpy(arrays)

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
        samples, models, loss = round(sum(found.counts.values())), dict(found.arrays), 0.0
        size = sum(array.nbytes for array in self._latest.values())
        notes = {
            "clients": sorted(models),
            "samples": samples,
            "bytes_sent": 2 * size * len(models),
        }
        if self._anew:
            mean = None if found.missing else self._aggregate(received)
            require_whole_round(mean is not None, found.missing)
            models, loss = {_EVERYONE: mean or {}}, found.mean_loss()
        replies = Replies(notes=notes)
        for member, fit in fits:
            arrays = models.get(member.client)
            if arrays is None or (name := run.summed.mismatch(arrays)):
                cause = f"its array {quoted(name)} has another shape" if arrays and name else ""
                replies.failures.append(
                    ClientError(
                        member.client, cause or found.missing.get(member.client, "no reply")
                    )
                )
                continue
            slot = FitOrder.model_validate_json(str(fit.config[FIT])).slot
            report = FitReport(
                slot=slot, loss=loss, processed=0, seconds=0, trainable=self.trainable
            )
            trained, count = (
                ndarrays_to_parameters(self.weights(arrays)),
                member.profile.count("keep"),
            )
            result = FitRes(Status(Code.OK, ""), trained, count, {FIT: report.model_dump_json()})
            replies.results.append((member, result))
        return replies

    def held_out_error(self, parameters: Parameters) -> float | None:
        """Ask the app's evaluate handlers for a model's error."""
        return self._error_of(self.arrays(parameters))
