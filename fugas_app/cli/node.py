"""`fugas node`: run one site's SuperNode."""

from contextlib import suppress
from pathlib import Path

from clients.common.errors import InputError
from clients.common.quoting import data_unquoted
from clients.data.site_key import user_key_file
from clients.node_config import NodeConfig
from fugas_app import terminal
from fugas_app.cli.inspect import inspect
from fugas_app.errors import RunError
from fugas_app.launch.node import warm_node
from fugas_app.launch.processes import environment
from fugas_app.settings.keys import Settings
from fugas_app.settings.loading import Flat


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
