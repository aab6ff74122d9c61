"""`fugas node` and `fugas sandbox`: run a site's node, or a whole federation on this machine."""

import shlex
from contextlib import suppress
from pathlib import Path

from clients.common.errors import InputError, data_unquoted
from clients.data.site_key import user_key_file
from clients.node_config import NodeConfig
from fugas_app import terminal
from fugas_app.cli.inspect import inspect
from fugas_app.errors import RunError
from fugas_app.launch.node import warm_node
from fugas_app.launch.processes import environment
from fugas_app.launch.sandbox import NAME, Sandbox, sites_in, write_digit_sites
from fugas_app.settings.keys import Settings
from fugas_app.settings.loading import Flat
from fugas_app.store.files import COMMAND_LOCK, locked


def _warn_of_open_key(file: Path) -> None:
    """A key is created private, but one that was copied or restored may not be."""
    if file.exists() and file.stat().st_mode & 0o077:
        terminal.warn(f"other users may read the site's secret key {file}. Give it chmod 600.")


def run_node(arguments: list[str], node_config: str, overrides: Flat | None) -> None:
    """Run the SuperNode until it stops or Ctrl-C is pressed.

    Unless `overrides` is None, the site's data is first inspected with those settings.
    """
    from flwr.common.config import parse_config_args

    try:
        config = parse_config_args([node_config])
    except Exception as error:
        raise InputError(f"--node-config cannot be read: {error}") from None
    site = NodeConfig.of(config, Settings().setup(0, None))
    if site.key_file:  # Or a missing folder would show only in the middle of a run.
        site.tracer_key(seed=0)
    _warn_of_open_key(Path(site.key_file).expanduser() if site.key_file else user_key_file())
    if site.source and overrides is not None:
        try:
            with data_unquoted():  # A service's output goes to the system's journal.
                inspect(site.source, None, overrides, site.client, as_json=False)
        except InputError as error:
            advice = "Give the run's data.* settings with --set, or skip this with --no-check."
            raise InputError(f"{error}\nIs it read otherwise in training? {advice}") from None
    flags = [*arguments, "--node-config", node_config]
    with warm_node(flags, environment(), None, Path.cwd()) as node, suppress(KeyboardInterrupt):
        for line in node.process.stdout or ():
            print(line, end="", flush=True)
        if node.process.wait():
            raise RunError("the SuperNode has stopped.")


def serve(folder: Path, sites: Path | None) -> None:
    """Start a SuperLink and one SuperNode per site, and keep them up until Ctrl-C."""
    if sites is not None:
        sites_in(sites)
    with locked(folder, COMMAND_LOCK), Sandbox(folder) as sandbox:
        if sites is None:
            write_digit_sites(sites := folder / "sites")
        link = sandbox.start_superlink()
        nodes = sandbox.start_nodes(sites_in(sites))
        terminal.say(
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
