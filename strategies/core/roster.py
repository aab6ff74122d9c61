"""Who is in the federation, by stable id. Flower's own node ids change between runs."""

import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from logging import WARNING

from flwr.common import GetPropertiesIns, log
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from pydantic import ValidationError

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import MOST_SAMPLES, PROFILE, SCOPE, Profile, Scope
from strategies.core.errors import RoundError
from strategies.core.plan import Plan


@dataclass(frozen=True)
class Participant:
    """A connected client: Flower's proxy for its node, and what it said about its data."""

    proxy: ClientProxy
    profile: Profile


class Roster:
    """Finds out which client each connected node is, and remembers the answer."""

    def __init__(self, scope: Scope, plan: Plan) -> None:
        self._scope, self._plan = scope, plan
        self._profiles: dict[str, Profile] = {}

    def _handshake(self, proxy: ClientProxy) -> Profile | RoundError:
        """Ask a node who it is, and only then tell it its own part of the request."""
        try:
            profile = self._ask(proxy, Scope())
            own = self._scope.seen_by(profile.client)
            return profile if own == Scope() else self._ask(proxy, own)
        except RoundError as error:
            return error

    def _ask(self, proxy: ClientProxy, scope: Scope) -> Profile:
        question = GetPropertiesIns({SCOPE: scope.model_dump_json()})
        try:
            answer = proxy.get_properties(question, timeout=self._plan.wait, group_id=0)
            profile = Profile.model_validate_json(str(answer.properties[PROFILE]))
        except (ValidationError, KeyError) as error:
            raise RoundError(
                f"node {proxy.cid} failed the handshake ({error}); is it an UnlearningClient?"
            ) from error
        except ValueError as error:
            raise RoundError(f"node {proxy.cid} failed the handshake: {error}") from error
        if profile.count("all") > MOST_SAMPLES:
            raise RoundError(f"client {quoted(profile.client)} claims an absurd number of samples")
        return profile

    def members(self, manager: ClientManager) -> dict[str, Participant]:
        """Return the connected clients, sorted by id. Only new nodes are asked who they are.

        Nodes that fail to say so are left out of this round, as far as the quorum allows.
        """
        if not manager.wait_for(self._plan.min_clients, timeout=self._plan.wait):
            raise RoundError(
                f"only {manager.num_available()} of {self._plan.min_clients} clients connected "
                f"within {self._plan.wait} s"
            )
        proxies = dict(manager.all())
        new = {cid: proxy for cid, proxy in proxies.items() if cid not in self._profiles}
        with ThreadPoolExecutor(16) as pool:
            answers = dict(zip(new, pool.map(self._handshake, new.values()), strict=True))
        self._profiles |= {cid: a for cid, a in answers.items() if isinstance(a, Profile)}
        failed = {cid: a for cid, a in answers.items() if isinstance(a, RoundError)}
        if len(proxies) - len(failed) < math.ceil(self._plan.quorum * len(proxies) - 1e-9):
            raise next(iter(failed.values()))
        for cid, error in failed.items():
            log(WARNING, "%s. The round goes on without it.", error)
            del proxies[cid]
        members: dict[str, Participant] = {}
        for cid, proxy in proxies.items():
            member = Participant(proxy, self._profiles[cid])
            if members.setdefault(member.profile.client, member) is not member:
                raise RoundError(f"two nodes claim to be client {quoted(member.profile.client)}")
        return dict(sorted(members.items()))

    def greet_again(self, clients: Collection[str]) -> None:
        """Drop what these clients said, so that the next round asks them again."""
        self._profiles = {cid: p for cid, p in self._profiles.items() if p.client not in clients}

    def require_forgetting(self, members: dict[str, Participant]) -> None:
        """Raise a `RoundError` unless the clients with the data to forget are connected."""
        request = self._scope.request
        for client in (*request.clients, *request.samples):
            if client not in members:
                raise RoundError(
                    f"client {quoted(client)} is to forget, but is not connected. "
                    f"The connected clients are {quoted_list(members)}."
                )
        if not any(member.profile.forget for member in members.values()):
            raise RoundError("no connected client holds any of the data to forget")
