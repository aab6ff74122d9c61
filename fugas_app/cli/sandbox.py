"""`fugas sandbox`: run a whole federation of real processes on this machine."""

import shlex
from pathlib import Path

from fugas_app import terminal
from fugas_app.errors import RunError
from fugas_app.launch.sandbox import NAME, Sandbox, sites_in, write_digit_sites
from fugas_app.store.files import COMMAND_LOCK, locked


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
