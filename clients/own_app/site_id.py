"""A site's id, which unlike Flower's node id stays the same from run to run."""

import unicodedata

from flwr.app import Context

from clients.common.errors import InputError, quoted


def site_id(context: Context) -> str:
    """Read the node config's `client-id`, or else its `partition-id`."""
    config = context.node_config
    given = config.get("client-id", config.get("partition-id"))
    if given is None:
        raise InputError(
            "its node config has neither client-id nor partition-id. Start it with "
            "--node-config 'client-id=\"NAME\"'"
        )
    name = unicodedata.normalize("NFC", str(given).strip())
    if not (0 < len(name) <= 200 and name.isprintable()):
        raise InputError(f"its id {quoted(name[:200])} must be 1 to 200 printable characters")
    return name


def partition_count(context: Context) -> int | None:
    """Read `num-partitions` at a site with no `client-id`. Its data may depend on that number."""
    config = context.node_config
    count = str(config.get("num-partitions"))
    return int(count) if count.isdecimal() and "client-id" not in config else None
