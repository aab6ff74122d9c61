"""Check FUGAS on this machine's GPU, and time a round there. It downloads nothing."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.gpu_checks import CHECKS
from fugas_app.launch.processes import Supervised, environment

SECONDS = 540
"""For all checks together."""
RESERVE = 40
"""A check that hangs is stopped in time to leave each later one this many seconds."""


def run_checks(commands: Mapping[str, Sequence[str]], seconds: float = SECONDS) -> list[str]:
    """Run each check's command, print what it says, and return the names of those that failed.

    Each has a process of its own, since one CUDA error spoils all later work in its process.
    """
    deadline, failed = time.monotonic() + seconds, []
    for place, (name, command) in enumerate(commands.items(), start=1):
        started = time.monotonic()
        allowed = deadline - started - RESERVE * (len(commands) - place)
        with (
            tempfile.NamedTemporaryFile("r", errors="replace") as log,
            Supervised(command, environment(), Path(log.name), Path(__file__).parents[1]) as check,
        ):
            try:
                outcome = "FAILED" if check.process.wait(allowed) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "FAILED: out of time"
            print(f"{name}: {outcome} ({time.monotonic() - started:.0f} s)")
            print("".join(f"  {line}" for line in log), end="", flush=True)
        if outcome != "passed":
            failed.append(name)
    return failed


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the checks that the command line chooses, and exit with status 1 unless all pass."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    names = parser.parse_args(arguments).only
    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} finds no GPU here, so nothing was checked.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        check = [sys.executable, "-m", "benchmarks.gpu_checks", "cuda", folder]
        failed = run_checks({name: [*check, name] for name in names})
    if failed:
        sys.exit(f"error: {len(failed)} of {len(names)} checks failed: {', '.join(failed)}.")
    print(f"All {len(names)} checks passed.")


if __name__ == "__main__":
    main()
