"""Keep Flower, Ray and W&B from contacting anything that the user did not ask for."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
LOCAL_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""On any system, this keeps Ray on loopback."""
_REAL_HOME = "FUGAS_REAL_HOME"


def shield_ray() -> None:
    """In a simulation that is about to start Ray, give Ray a home folder of its own.

    Even with usage statistics off, Ray asks cloud metadata addresses which cloud it runs in,
    unless it finds ray_bootstrap_config.yaml in $HOME.
    """
    if "flwr.simulation.app" not in sys.modules or _REAL_HOME in os.environ:
        return
    home = tempfile.mkdtemp(prefix="fugas-home-", dir=os.environ.get("RAY_TMPDIR"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
    if (token := Path.home() / ".ray").exists():  # A cluster's access token lies there.
        (Path(home) / ".ray").symlink_to(token)
    os.environ.setdefault("XDG_STATE_HOME", str(Path.home() / ".local/state"))  # The user's key.
    os.environ.update({_REAL_HOME: str(Path.home()), "HOME": home, "RAY_USAGE_STATS_ENABLED": "0"})


def restore_home() -> None:
    """Once Ray is up, let this process find the user's caches and credentials again."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[_REAL_HOME]
