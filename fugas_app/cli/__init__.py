"""The `fugas` command: what it checks before Flower starts, and what it shows."""

import gc
import os
import sys

from fugas_app import hidden_package
from fugas_app.offline import QUIET
from fugas_app.systems import unsupported_system


def main() -> None:
    """Run the `fugas` command, unless a package of the user's hides one of ours."""
    if problem := unsupported_system():
        print(f"error: {problem}", file=sys.stderr)
        sys.exit(2)
    if problem := hidden_package():
        way = "or take its folder off PYTHONPATH and name it as path/file.py:Name"
        print(f"error: {problem}, {way}.", file=sys.stderr)
        sys.exit(2)
    os.environ.update(QUIET)  # This process opens data too.
    gc.set_threshold(50_000)  # By default, it walks through the libraries' objects for seconds.
    from fugas_app.cli.app import run

    run()
