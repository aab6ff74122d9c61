"""The `fugas` command: what it checks before Flower starts, and what it shows."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from fugas_app.offline import QUIET
from fugas_app.systems import unsupported_system

_LANDMARKS = {"clients": "protocol/instructions.py", "strategies": "core/base.py"}


def main() -> None:
    """Run the `fugas` command, unless a package of the user's hides one of ours."""
    if problem := unsupported_system():
        print(f"error: {problem}", file=sys.stderr)
        sys.exit(2)
    for package, landmark in _LANDMARKS.items():
        spec = find_spec(package)
        if spec and spec.origin and not (Path(spec.origin).parent / landmark).exists():
            print(
                f'error: {spec.origin} hides the package "{package}" of FUGAS. Rename it, or take '
                "its folder off PYTHONPATH and name it as path/file.py:Name.",
                file=sys.stderr,
            )
            sys.exit(2)
    os.environ.update(QUIET)  # This process opens data too.
    from fugas_app.cli.app import run

    run()
