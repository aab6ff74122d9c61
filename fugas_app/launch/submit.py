"""Submit a job to Flower: to a private SuperLink, or to one that the user names."""

import math
import os
import queue
import re
import shutil
import subprocess
import threading
import time
import tomllib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import tomli_w

from clients.common.errors import InputError, quoted, suggestion
from clients.node_config import WORKING_FOLDER
from fugas_app import __version__
from fugas_app.errors import RunError
from fugas_app.events import append_to_log, parse_event
from fugas_app.launch.processes import Supervised, environment, free_port
from fugas_app.offline import LOCAL_RAY
from fugas_app.settings.job import Job
from fugas_app.settings.keys import DEFAULT_CLIENTS, Settings
from fugas_app.settings.loading import PRESETS
from fugas_app.store.files import JOB, LOG, WRITER_LOCK, is_locked

Event = dict[str, Any]

_CRASH = "An exception occured!!"
"""What Flower writes, so spelt, before an error of its simulation's backend."""
_PACKAGES = ("fugas_app", "strategies", "clients")
MOST_WORKERS_PER_GPU = 8
_MOST_FED = 32
"""Flower feeds its workers from a thread pool of Python's default size."""
# Training frees and allocates the same few megabytes at every step. Left alone, glibc gives them
# back to the kernel each time, and the page faults cost more than some layers do.
_KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


def connection(name: str) -> dict[str, Any]:
    """Read a SuperLink's entry from Flower's own configuration."""
    file = Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr") / "config.toml"
    try:
        entries = tomllib.loads(file.read_text(encoding="utf-8")).get("superlink", {})
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read Flower's configuration {file}: {error}") from None
    known = {key: entry for key, entry in entries.items() if isinstance(entry, dict)}
    if name not in known:
        raise InputError(f"{file} names no SuperLink {quoted(name)}. {suggestion(name, known)}")
    return known[name]


def write_bundle(folder: Path, job_file: Path) -> None:
    """Copy the installed code into a Flower app, so that a checkout and a wheel run alike.

    Every node receives and keeps the bundle, so it says only where the server finds its job.
    """
    root = Path(__file__).parents[2]
    for package in _PACKAGES:
        shutil.copytree(
            root / package, folder / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copytree(PRESETS, folder / "fugas_app/conf", dirs_exist_ok=True)
    components = {"serverapp": "fugas_app.server_app:app", "clientapp": "fugas_app.client_app:app"}
    app = {"publisher": "fugas", "components": components, "config": {"job": str(job_file)}}
    project = {"name": "fugas", "version": __version__, "description": "", "license": "Apache-2.0"}
    content = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(content, encoding="utf-8")


def federation_config(
    settings: Settings,
    cpus: int,
    gpus: int,
    own_ray: bool = True,
    per_gpu: int = MOST_WORKERS_PER_GPU,
) -> str:
    """Build `--federation-config`: one CPU per worker, and an equal share of any GPU."""
    clients = settings.clients or DEFAULT_CLIENTS
    workers = settings.workers or min(cpus, clients, gpus * per_gpu or cpus)
    workers = min(workers, _MOST_FED, cpus + 4) if own_ray else workers
    # A share is rounded down, so that all of a GPU's workers fit on it.
    gpu_share = 1000 // math.ceil(workers / gpus) / 1000 if gpus else 0.0
    values: dict[str, object] = {
        # Any node can play any client, and Flower's polling grows with nodes × messages.
        "num-supernodes": min(clients, max(16, 4 * workers)),
        "client-resources-num-cpus": 1,
        "client-resources-num-gpus": gpu_share,
    }
    if own_ray:
        values |= {"init-args-num-cpus": workers, "init-args-num-gpus": gpus}
    return " ".join(f"{key}={value}" for key, value in values.items())


class ServerWatch:
    """Notices within seconds that the server has died, where Flower would take a minute.

    A running job holds its folder's lock, and one that ends by itself deletes its job file.
    """

    def __init__(self, link: Supervised | None, job_file: Path) -> None:
        self._link, self._job_file = link, job_file
        self._last_seen: float | None = None

    def check(self) -> None:
        """Raise if the SuperLink or the ServerApp's process is gone."""
        if self._link is not None and not self._link.running:
            raise RunError("the SuperLink died. Give the same command again to resume.")
        if is_locked(self._job_file.parent, WRITER_LOCK):
            self._last_seen = time.monotonic()
        elif self._last_seen and time.monotonic() > self._last_seen + 3 and self._job_file.exists():
            raise RunError(
                "the ServerApp's process died, perhaps for lack of memory. Give the same command "
                "again to resume."
            )


def _lines(flower: Supervised, server: ServerWatch) -> Iterator[str]:
    lines: queue.Queue[str | None] = queue.Queue()

    def read() -> None:
        for line in flower.process.stdout or ():
            lines.put(line)
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    while True:
        with suppress(queue.Empty):
            if (line := lines.get(timeout=1)) is None:
                return
            yield line
        if lines.empty():
            server.check()


def start_private_superlink(
    work: Path, tuned: bool = True
) -> tuple[Supervised, dict[str, str], int]:
    """Start a SuperLink for a simulation.

    Returns it, an environment in which `flwr` knows it as "private", and its port.
    """
    port, home = free_port(), work / "flower"
    home.mkdir()
    entry = {"default": "private", "private": {"address": f"127.0.0.1:{port}", "insecure": True}}
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": entry}))
    # With RAY_ADDRESS set, the simulation joins that cluster and starts no Ray of its own.
    ray = {} if os.environ.get("RAY_ADDRESS") else {**LOCAL_RAY, "RAY_TMPDIR": str(work)}
    env = environment(FLWR_HOME=str(home), **ray, **(_KEEP_HEAP if tuned else {}))
    env[WORKING_FOLDER] = os.getcwd()
    command = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
    return Supervised(command, env, work / "superlink.log", work, work, signs_off=False), env, port


def submit(
    job: Job,
    work: Path,
    gpus: int,
    on_event: Callable[[Event], None],
    per_gpu: int = MOST_WORKERS_PER_GPU,
) -> Event:
    """Run the job to its end. Returns the closing event, which has the exit status."""
    job_file = Path(str(job.settings.out), JOB)
    write_bundle(work / "app", job_file)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    own_ray = job.superlink is None and not os.environ.get("RAY_ADDRESS")
    resources = federation_config(job.settings, cpus, gpus, own_ray, per_gpu)
    tail: deque[str] = deque(maxlen=25)
    run_id, crash = None, ""
    with ExitStack() as stack:
        job_file.touch(0o600)
        job_file.write_text(job.model_dump_json(), encoding="utf-8")
        stack.callback(job_file.unlink, missing_ok=True)
        env, link = environment(), None
        if job.superlink is None:
            link, env, port = start_private_superlink(work)
            stack.enter_context(link).await_port(port)
        name = job.superlink or "private"
        command = ["flwr", "run", "--stream", "--federation-config", resources, "--", "app", name]
        flower = stack.enter_context(Supervised(command, env, None, work))
        try:
            for line in _lines(flower, ServerWatch(link, job_file)):
                if (event := parse_event(line)) is None:
                    tail.append(re.sub(r"\x1b\[[0-9;]*m", "", line))
                    append_to_log(job_file.with_name(LOG), "flower", tail[-1].rstrip())
                    run_id = run_id or next(iter(re.findall(r"started run (\d+)", line)), None)
                    crash = crash or tail[-1].partition(_CRASH)[2].strip()
                elif "status" in event:
                    return event
                else:
                    on_event(event)
        except RunError as error:
            append_to_log(job_file.with_name(LOG), "error", str(error))
            raise
        except KeyboardInterrupt:
            if link is None and run_id:
                with suppress(subprocess.SubprocessError):
                    stop = ["flwr", "stop", "--", run_id, name]
                    subprocess.run(stop, env=env, capture_output=True, timeout=30, check=False)
            raise
    if run_id is None:
        raise RunError(f"Flower did not accept the run. Is the SuperLink up?\n{''.join(tail)}")
    if crash:  # Flower's own last words name no cause.
        raise RunError(
            f"Ray, which runs the simulation, failed: {crash} If the machine is busy, give the "
            "same command again later, or add --in-process, which needs no Ray."
        )
    raise RunError(
        "the run ended early. Give the same command to resume. Flower's last "
        f"words:\n{''.join(tail)}"
    )
