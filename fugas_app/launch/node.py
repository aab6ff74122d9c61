"""Run a site's SuperNode, with warm ClientApps and its data kept decoded."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from clients.data.shared_cache import SCRATCH
from fugas_app.launch.processes import Supervised, private_folder


@contextmanager
def warm_node(
    arguments: Sequence[str],
    env: Mapping[str, str],
    log: Path | None,
    cwd: Path,
) -> Iterator[Supervised]:
    """Run a SuperNode while the block lasts. `arguments` are those of `flower-supernode`."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("warm.py")), *arguments]
    with (
        private_folder() as scratch,
        Supervised(command, {**env, SCRATCH: str(scratch)}, log, cwd, scratch) as node,
    ):
        yield node
