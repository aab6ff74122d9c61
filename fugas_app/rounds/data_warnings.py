"""Pass on what the sites have to say about their data."""

from clients.common.errors import quoted_list
from fugas_app.federation.members import Federation


def warn_of_data(federation: Federation) -> None:
    """Repeat the sites' warnings about their data, each once, with the clients that gave it."""
    clients: dict[str, list[str]] = {}
    for client, member in federation.members.items():
        for caution in member.handshake.cautions:
            clients.setdefault(caution, []).append(client)
    for caution, names in clients.items():
        is_general = len(names) == len(federation.members)
        federation.reporter.warn(
            caution if is_general else f"client {quoted_list(names)}: {caution}"
        )
