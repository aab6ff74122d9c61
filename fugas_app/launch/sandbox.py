"""A real federation on one machine: a SuperLink and a SuperNode per site, with TLS and keys."""

import io
import ipaddress
import json
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from clients.data.readers.folders import site_entries
from clients.data.readers.public import read_public
from clients.data.site_key import SiteKey
from clients.protocol.data_settings import DataSettings
from fugas_app.errors import RunError
from fugas_app.launch.node import warm_node
from fugas_app.launch.processes import STARTUP_SECONDS, Supervised, environment, free_port
from fugas_app.store.files import file_name, write_whole

_VALID = timedelta(days=3650)


def _write_secret(path: Path, key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> None:
    write_whole(path, key.private_bytes(Encoding.PEM, form, NoEncryption()))


def write_node_key(path: Path) -> None:
    """Write a new private key to `path`, and its public key beside it, as Flower reads them."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    write_whole(path.with_name(f"{path.name}.pub"), public, shared=True)
    _write_secret(path, key, PrivateFormat.OpenSSH)


def write_certificates(folder: Path, addresses: Sequence[str]) -> None:
    """Write server.key, server.pem and, last, ca.crt. The authority's own key is not kept."""
    authority, server = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer = x509.Name.from_rfc4514_string("CN=FUGAS sandbox authority")
    start = datetime.now(UTC) - timedelta(hours=1)

    def issue(
        subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), serial, start, start + _VALID
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)

    hosts = x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address(a)) for a in addresses]
    )
    signs = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    _write_secret(folder / "server.key", server, PrivateFormat.PKCS8)
    write_whole(
        folder / "server.pem", issue(x509.Name.from_rfc4514_string("CN=SuperLink"), server, hosts)
    )
    root = issue(issuer, authority, x509.BasicConstraints(True, 0), signs)
    write_whole(folder / "ca.crt", root, shared=True)


NAME = "sandbox"
_LOOPBACK = "127.0.0.1"


class Sandbox(ExitStack):
    """A federation of real processes, all of which end with the `with` block.

    Keys and Flower's database stay in `folder`, so that it can be started again.
    """

    def __init__(self, folder: Path, host: str = _LOOPBACK) -> None:
        super().__init__()
        self.folder, self.host, self.port = folder.resolve(), host, free_port()
        self.home = self.folder / "flower"
        self._keys = self.folder / "keys"
        self._env = environment(FLWR_HOME=str(self.home))

    def flwr(self, *arguments: str) -> dict[str, Any]:
        """Run a `flwr` command against this SuperLink, and return its JSON answer."""
        command = ["flwr", *arguments, NAME, "--format", "json"]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True, check=False)
        try:
            answer = dict(json.loads(done.stdout))
        except ValueError:
            answer = {"error-message": done.stdout + done.stderr}
        if not answer.get("success"):
            raise RunError(f"flwr {' '.join(arguments)} failed: {answer.get('error-message')}")
        return answer

    def start_superlink(self) -> Supervised:
        """Start the SuperLink with TLS and node authentication, and wait until it listens."""
        self._keys.mkdir(mode=0o700, parents=True, exist_ok=True)
        authority = self._keys / "ca.crt"
        if not authority.exists():
            write_certificates(self._keys, sorted({self.host, _LOOPBACK}))
        entry = {"address": f"{self.host}:{self.port}", "root-certificates": str(authority)}
        write_whole(
            self.home / "config.toml", tomli_w.dumps({"superlink": {"default": NAME, NAME: entry}})
        )
        (self.folder / "state.db").touch(0o600)  # SQLite's other files get the same mode.
        command = [
            *("flower-superlink", "--host", self.host, "--port", str(self.port)),
            *(
                "--ssl-ca-certfile",
                str(authority),
                "--ssl-certfile",
                str(self._keys / "server.pem"),
            ),
            *("--ssl-keyfile", str(self._keys / "server.key"), "--enable-supernode-auth"),
            *("--database", str(self.folder / "state.db")),
        ]
        link = self.enter_context(
            Supervised(command, self._env, self.folder / "superlink.log", self.folder)
        )
        link.await_port(self.port, self.host)
        return link

    def key(self, client: str, register: bool = True) -> Path:
        """Return the file of a client's node key, which is made and registered on first use."""
        key = self._keys / f"node-{file_name(client)}"
        if not key.exists():
            write_node_key(key)
        registered = key.with_name(f"{key.name}.registered")
        if register and not registered.exists():
            self.flwr("supernode", "register", f"{key}.pub")
            registered.touch()
        return key

    def start_node(
        self, client: str, data: Path, key: Path | None = None, stock: bool = False
    ) -> Supervised:
        """Start one client's SuperNode: a warm one, or with `stock` Flower's own."""
        key = key or self.key(client)
        # As a file, since Flower's key=value syntax cannot hold every id and path.
        config = key.with_name(f"{key.name}.toml")
        own = {"client-id": client, "data": str(data.resolve()), "tracer-key": f"{key}.tracer"}
        SiteKey.read_or_create(shared := self._keys / "ids.key")
        own["id-key"] = str(shared)
        write_whole(config, tomli_w.dumps(own))
        command = [
            *("--superlink", f"{self.host}:{self.port}"),
            *("--root-certificates", str(self._keys / "ca.crt"), "--port", str(free_port())),
            *("--auth-supernode-private-key", str(key), "--node-config", str(config)),
        ]
        env = self._env | {"FLWR_HOME": str(self.folder / key.name), "OMP_NUM_THREADS": "1"}
        log = self.folder / f"{key.name}.log"
        if stock:
            return self.enter_context(
                Supervised(["flower-supernode", *command], env, log, self.folder, private=True)
            )
        return self.enter_context(warm_node(command, env, log, self.folder))

    def start_nodes(self, sites: Mapping[str, Path], stock: bool = False) -> dict[str, Supervised]:
        """Start a SuperNode for each site, and wait until all are online."""
        start = partial(self.start_node, stock=stock)
        nodes = {client: start(client, data) for client, data in sites.items()}
        deadline = time.monotonic() + STARTUP_SECONDS
        while self.online() < len(nodes) or not all(node.running for node in nodes.values()):
            if time.monotonic() > deadline:
                raise RunError(f"not all nodes came online. Their logs are in {self.folder}.")
            time.sleep(1)
            # After an abrupt stop, Flower refuses a key until it notices that its node is gone.
            nodes |= {c: start(c, sites[c]) for c, node in nodes.items() if not node.running}
        return nodes

    def online(self) -> int:
        """Count the nodes that the SuperLink lists as online."""
        return sum(node["status"] == "online" for node in self.flwr("supernode", "list")["nodes"])


def write_digit_sites(folder: Path, count: int = 3) -> None:
    """Deal scikit-learn's digits out to `count` sites, each with a folder of its own."""
    digits = read_public("digits")
    for index in range(count):
        content = io.BytesIO()
        share: dict[str, Any] = {name: array[index::count] for name, array in digits.items()}
        np.savez_compressed(content, **share)
        write_whole(folder / f"site-{index + 1}" / "digits.npz", content.getvalue())


def sites_in(folder: Path) -> dict[str, Path]:
    """Find each site's file or folder in `folder`, by client id."""
    return site_entries(DataSettings(path=str(folder), split="sites"))
