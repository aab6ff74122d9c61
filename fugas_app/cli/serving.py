"""The commands that keep Flower up: a whole federation on this machine, or one site's node."""

import shlex
from contextlib import suppress
from pathlib import Path

from clients.common.errors import InputError
from clients.seat import Seat
from fugas_app.cli import display
from fugas_app.cli.inspecting import inspect
from fugas_app.errors import RunError
from fugas_app.launch.node import warm_node
from fugas_app.launch.processes import environment
from fugas_app.launch.sandbox import NAME, Sandbox, sites_in, write_digit_sites
from fugas_app.settings.keys import Settings
from fugas_app.settings.sources import Flat
from fugas_app.store.files import COMMAND_LOCK, locked


def serve(folder: Path, sites: Path | None) -> None:
    if sites is not None:
        sites_in(sites)
    with locked(folder, COMMAND_LOCK), Sandbox(folder) as sandbox:
        if sites is None:
            write_digit_sites(sites := folder / "sites")
        link = sandbox.start_superlink()
        nodes = sandbox.start_nodes(sites_in(sites))
        display.say(
            f"The federation is up, with {len(nodes)} nodes. Ctrl-C stops it. In another "
            "terminal:\n"
            f"  export FLWR_HOME={shlex.quote(str(sandbox.home))}\n"
            f"  fugas train --superlink {NAME} --set train.rounds=3 --out runs/sandbox-model"
        )
        try:
            link.process.wait()
        except KeyboardInterrupt:
            return
        raise RunError(f"the SuperLink stopped. Its log is {link.log}.")


def run_node(arguments: list[str], node_config: str, overrides: Flat | None) -> None:
    """With `overrides`, the data is first read as those settings have it."""
    from flwr.common.config import parse_config_args

    try:
        config = parse_config_args([node_config])
    except Exception as error:
        raise InputError(f"--node-config cannot be read: {error}") from None
    seat = Seat.of(config, Settings().setup(0, None))
    if seat.key_file:  # Or a missing folder would show only in the middle of a run.
        seat.tracer_key(seed=0)
    if seat.source and overrides is not None:
        try:
            inspect(seat.source, None, overrides, seat.client, as_json=False)
        except InputError as error:
            advice = "Give the run's data.* settings with --set, or skip this with --no-check."
            raise InputError(f"{error}\nIs it read otherwise in training? {advice}") from None
    flags = [*arguments, "--node-config", node_config]
    with warm_node(flags, environment(), None, Path.cwd()) as node, suppress(KeyboardInterrupt):
        for line in node.process.stdout or ():
            print(line, end="", flush=True)
        if node.process.wait():
            raise RunError("the SuperNode has stopped.")
