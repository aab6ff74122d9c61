"""A node's own config: which client it is, and where its data and its key are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flwr.common import Scalar

from clients.common.errors import InputError, quoted, suggestion
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import partition_id
from clients.data.site_key import SiteKey
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import EVERY_SITE
from clients.protocol.run_setup import Setup

NODE_KEYS = ("client-id", "data", "tracer-key", "id-key", "partition-id", "num-partitions")
WORKING_FOLDER = "FUGAS_WORKING_FOLDER"
"""The variable that tells a simulation's workers in which folder the command was given."""


@dataclass(frozen=True)
class NodeConfig:
    """Which client a node is, and where its data comes from."""

    client: str
    source: str | None = None
    partition: int = 0
    partitions: int = 1
    key_file: str | None = None
    simulated: bool = False
    secret_keys: bool = False
    id_key_file: str | None = None

    @classmethod
    def of(
        cls, node_config: Mapping[str, Scalar], setup: Setup, simulated: bool = False
    ) -> "NodeConfig":
        """Read Flower's `--node-config`, which names a site's own data or a share of a pool."""
        key_file, ids = (
            str(node_config[k]) if k in node_config else None for k in ("tracer-key", "id-key")
        )
        if "data" in node_config and "client-id" in node_config:
            client = str(node_config["client-id"]).strip()
            return cls(
                client, str(node_config["data"]), 0, setup.clients or 1, key_file, id_key_file=ids
            )
        if "data" in node_config or not {"partition-id", "num-partitions"} <= node_config.keys():
            problem = "--node-config needs client-id and data, or partition-id and num-partitions."
            if unknown := [key for key in node_config if key not in NODE_KEYS]:
                hint = suggestion(unknown[0], NODE_KEYS)
                problem += f" {quoted(unknown[0])} is not a known key. {hint}"
            raise InputError(problem)
        index = int(node_config["partition-id"])
        partitions = setup.clients or int(node_config["num-partitions"])
        client = partition_id(setup.data, index)
        return cls(client, None, index, partitions, key_file, simulated, setup.secret_keys, ids)

    def locate(self, file: str, data: DataSettings) -> Path:
        """Find a file. A relative path starts at the client's data folder, or beside its file."""
        source = Path(self.source or site_entries(data).get(self.client, ".")).expanduser()
        source = Path(os.environ.get(WORKING_FOLDER, ".")) / source
        return (source if source.is_dir() else source.parent) / Path(file).expanduser()

    def tracer_key(self, seed: int) -> SiteKey:
        """Return the site's secret key, from which the tracer's noise and the canaries come."""
        if self.key_file is not None:
            return SiteKey.read_or_create(Path(self.key_file).expanduser())
        if self.simulated and self.secret_keys:
            return SiteKey.of_this_user(f"{self.client}, simulated with seed {seed}")
        if self.simulated:
            return SiteKey.simulated(seed, self.client)
        raise InputError(
            "this run has a tracer or canaries, so --node-config needs tracer-key: the absolute "
            "path of a file for the site's secret key. It is created on first use."
        )

    def marking_key(self, seed: int) -> SiteKey:
        """Return the key with which forgotten samples are marked.

        It is the tracer's key. A node that names none keeps a key in its user's state folder.
        """
        if self.key_file is not None or self.simulated:
            return self.tracer_key(seed)
        return SiteKey.of_this_user(self.client)

    def id_keys(self, data: DataSettings) -> tuple[SiteKey, ...]:
        """Return the keys that read people's ids: the site's own, and then any that all share.

        None follows from a simulation's seed, which the server knows.
        """
        own = self.tracer_key(0) if self.key_file else SiteKey.of_this_user(self.client)
        if not data.shared_ids:
            return (own,)
        if self.id_key_file:
            return own, SiteKey.read(Path(self.id_key_file).expanduser())
        if self.simulated:
            return own, SiteKey.of_this_user(EVERY_SITE)
        raise InputError(
            "this run has data.shared-ids, so --node-config needs id-key: the absolute path of a "
            "file with the key that all sites share. Get it from another site, not the server."
        )
