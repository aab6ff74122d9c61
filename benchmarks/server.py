"""Benchmarks of the server's own work, and of the command's start."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server import SimpleClientManager

from clients.local.models import build_model
from clients.local.state_dict import get_arrays
from clients.protocol.instructions import FIT, FitOrder, FitReport, Profile
from clients.protocol.run_setup import HandshakeReply
from fugas_app.federation.admission import Member
from fugas_app.store.tensors import write_arrays
from strategies import Fugas, RoundUpdates, Train, Updates
from strategies.core.spectral import SpectralStep


def fastest(work: Callable[[], object], tries: int = 3) -> float:
    """Call `work` several times, and return its shortest time in seconds."""
    seconds = []
    for _ in range(tries):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def aggregation(_: Path) -> Iterator[str]:
    """Time all of FUGAS's `aggregate_fit` for 100 clients, on ResNet-18's layer shapes."""
    start = [p.detach().numpy() for p in build_model("resnet18", (3, 32, 32), 10).parameters()]
    cuts = np.cumsum([layer.size for layer in start])
    matrix = np.random.default_rng(0).random((100, cuts[-1]), dtype=np.float32)
    matrix -= 0.5
    matrix *= 1e-3
    matrix[0] = -0.2 * matrix[1:31].sum(axis=0)  # The forgetting client opposes thirty others.
    baseline = fastest(lambda: matrix @ matrix.T)

    manager, strategy = SimpleClientManager(), Fugas(["0"])
    for index in range(len(matrix)):
        profile = Profile(client=str(index), **{"keep" if index else "forget": {"a": 100}})
        manager.register(Member(HandshakeReply(profile=profile), index))
    results = []
    for member, fit in strategy.configure_fit(1, ndarrays_to_parameters(start), manager):
        parts = zip(start, np.split(matrix[int(member.client)], cuts[:-1]), strict=True)
        trained = ndarrays_to_parameters([layer - u.reshape(layer.shape) for layer, u in parts])
        slot = FitOrder.model_validate_json(fit.config[FIT]).slot
        report = FitReport(slot=slot, loss=0, processed=0, seconds=0, trainable=[True] * len(start))
        results.append(
            (member, FitRes(Status(Code.OK, ""), trained, 100, {FIT: report.model_dump_json()}))
        )
    seconds = fastest(lambda: strategy.aggregate_fit(1, results, []))
    tracemalloc.start()
    _, metrics = strategy.aggregate_fit(1, results, [])
    extra = tracemalloc.get_traced_memory()[1] / matrix.nbytes
    tracemalloc.stop()
    yield (
        f"FUGAS on 100 x {cuts[-1] / 1e6:.1f} M parameters, {metrics['binding']} constraints "
        f"binding: {seconds:.2f} s, {seconds / baseline:.2f}x one float32 G.G^T (target 3x); "
        f"extra memory {extra:.1%} of the updates (target 20%)"
    )


def spectral(_: Path) -> Iterator[str]:
    """Time the spectral step on the layer shapes of a small CNN, and of ResNet-18."""
    for name in ("cnn4", "resnet18"):
        layers = [p.detach().numpy() for p in build_model(name, (3, 32, 32), 10).parameters()]
        size = sum(layer.size for layer in layers)
        update = np.random.default_rng(0).standard_normal(size, np.float32) * 1e-3
        tracemalloc.start()
        step = partial(SpectralStep({}).step, layers, update, 0.8, 1)
        step()
        started = time.process_time()
        step()
        seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield (
            f"the spectral step for {name}, {size / 1e6:.1f} M parameters: {seconds:.2f} CPU s "
            f"(target 2 s); {peak / update.nbytes:.1f} copies of the model (target 3)"
        )


def history(_: Path) -> Iterator[str]:
    """Measure the size of the update norms that training records for FedEraser."""
    start, *ends = (
        [a.ravel() for a in get_arrays(build_model("cnn4", (3, 32, 32), 10))] for _ in range(11)
    )
    updates = RoundUpdates(Updates(start, []), Updates(start, ends, list("0123456789")))
    strategy = Train()
    for strategy.round in range(1, 501):
        strategy.step(updates)
    with tempfile.TemporaryDirectory() as folder:
        write_arrays(file := Path(folder) / "history.safetensors", strategy.memory)
        megabytes = file.stat().st_size / 1e6
    yield f"FedEraser's history, cnn4, 10 clients, 500 rounds: {megabytes:.2f} MB (target 5 MB)"


def startup(_: Path) -> Iterator[str]:
    """Time how long the command takes to print its help, and to refuse a bad setting."""
    run = partial(subprocess.run, capture_output=True)
    helping, refusing = (
        fastest(partial(run, [sys.executable, "-m", "fugas_app", *arguments]))
        for arguments in (["--help"], ["compare", "--set", "train.rate=-1"])
    )
    yield f"fugas --help: {helping:.2f} s; refusing a bad setting: {refusing:.2f} s (target 1 s)"
