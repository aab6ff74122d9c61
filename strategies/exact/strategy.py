"""The Flower strategy that collects the sites' sums, and solves for the head."""

import json
from collections.abc import Collection, MutableMapping, Sequence

from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from clients.common.errors import InputError, quoted
from clients.protocol.exact import EXACT, HEAD, REFUSAL, ExactOrder, Sums, SumsFacts
from clients.protocol.instructions import MOST_SAMPLES, SCOPE, Scope
from strategies.core.errors import RoundError
from strategies.core.plan import Plan
from strategies.core.replies import RejectedError, views
from strategies.core.roster import Roster
from strategies.exact.head import Head, solve_head
from strategies.exact.pooling import require_addable

AT_ONCE = 16
"""A round asks at most so many sites, since the server holds all its replies in memory."""


class NothingLeftError(InputError):
    """No site has a training sample left to solve for a head with."""


def read_sums(result: FitRes) -> Sums:
    """Read a site's sums from its reply, or reject the reply."""
    if REFUSAL in result.metrics:
        raise RejectedError(str(result.metrics[REFUSAL]))
    try:
        facts = SumsFacts.model_validate_json(str(result.metrics.get(EXACT, "")))
        sums = Sums(facts, *views(result.parameters))
    except (ValueError, TypeError, EOFError):
        raise RejectedError("its reply is not the sums of an exact head") from None
    if facts.samples > MOST_SAMPLES:
        raise RejectedError(f"it claims {facts.samples:,} samples")
    if fault := sums.fault():
        raise RejectedError(fault)
    return sums


class ExactHead(Strategy):
    """Asks the sites that are `due` for their sums, and then solves for the head of all `sites`.

    `sites` and `sums` hold what sites have sent before, and each reply replaces a site's entries.
    The failure of a `required` site is an error. Any other site keeps its earlier sums.
    """

    def __init__(
        self,
        order: ExactOrder,
        scope: Scope,
        sites: dict[str, SumsFacts],
        sums: MutableMapping[str, Sums],
        due: Collection[str] = (),
        required: Collection[str] = (),
        balanced: bool = False,
        class_order: Sequence[str] = (),
    ) -> None:
        self.order, self.scope, self.sites, self.sums = order, scope, sites, sums
        self.due, self.required = sorted(due), set(required)
        self.balanced, self.class_order = balanced, class_order
        self.head: Head | None = None
        self._roster = Roster(scope, Plan())
        self._asked: dict[str, str] = {}

    def solve(self) -> Head:
        """Solve for the head from the sums that are at hand. It asks no site."""
        if not any(facts.counts for facts in self.sites.values()):
            raise NothingLeftError("no training sample would be left. Some must be retained.")
        self.head = solve_head(self.sites, self.sums, self.balanced, self.class_order)
        return self.head

    def _config(self, client: str) -> dict[str, Scalar]:
        scope = self.scope.seen_by(client)
        return {EXACT: self.order.model_dump_json(), SCOPE: scope.model_dump_json()}

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return ndarrays_to_parameters([])

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Ask the next sites for their sums. They get no model, since no sum depends on one."""
        members = self._roster.members(client_manager)
        asked, self.due = self.due[:AT_ONCE], self.due[AT_ONCE:]
        self._asked = {members[client].proxy.cid: client for client in asked}
        return [
            (members[c].proxy, FitIns(ndarrays_to_parameters([]), self._config(c))) for c in asked
        ]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Keep each site's sums. Once no site is due, return the head."""
        reasons = {getattr(f, "client", ""): str(f) for f in failures}
        missing = {c: reasons.get(c) or "it did not answer" for c in self._asked.values()}
        for proxy, result in results:
            client = self._asked[proxy.cid]
            if REFUSAL in result.metrics and client in self.required:
                raise InputError(f"client {quoted(client)}: {result.metrics[REFUSAL]!s}")
            try:
                sums = read_sums(result)
            except RejectedError as error:
                missing[client] = str(error)
                continue
            self.sums[client], self.sites[client] = sums, sums.facts
            del missing[client]
        if failed := missing.keys() & self.required:
            reason = missing[min(failed)].rstrip(".")
            raise RoundError(f"client {quoted(min(failed))} did not send its sums: {reason}.")
        require_addable(self.sites)
        metrics: dict[str, Scalar] = {"missing": json.dumps(missing)}
        if self.due:
            return None, metrics
        return ndarrays_to_parameters(list(self.solve().arrays.values())), metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Ask each site with sums how the head, which `parameters` hold, does on held-out data."""
        if self.head is None:
            return []
        about = {HEAD: json.dumps([list(self.head.arrays), self.head.facts["classes"]])}
        return [
            (member.proxy, EvaluateIns(parameters, self._config(client) | about))
            for client, member in self._roster.members(client_manager).items()
            if client in self.sites
        ]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """The error rate, or the mean squared error, on the retained clients' held-out data."""
        if not (total := sum(result.num_examples for _, result in results)):
            return None, {}
        error = sum(result.loss * result.num_examples for _, result in results) / total
        if any(facts.has_targets for facts in self.sites.values()):
            return error, {"rmse": error**0.5}
        return error, {"accuracy": 1 - error}

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """The server holds no data."""
        return None
