"""Pass on what the sites have to say about their data."""

from collections.abc import Iterator, Mapping, Sequence

from clients.common.errors import quoted_list
from fugas_app.federation.members import Federation


def merged_cautions(cautions: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield each of the clients' warnings once. Unless all gave it, it names those that did."""
    clients: dict[str, list[str]] = {}
    for client, own in cautions.items():
        for caution in own:
            clients.setdefault(caution, []).append(client)
    for caution, names in clients.items():
        yield caution if len(names) == len(cautions) else f"client {quoted_list(names)}: {caution}"


def warn_of_data(federation: Federation) -> None:
    """Repeat the warnings that the sites gave about their data in the handshake."""
    members = federation.members.items()
    for caution in merged_cautions({c: member.handshake.cautions for c, member in members}):
        federation.reporter.warn(caution)
