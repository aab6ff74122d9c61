"""The checks of `make gpu`. Each compares a device with the CPU, or with itself.

Usage: python -m benchmarks.gpu_checks DEVICE FOLDER CHECK

With "cpu" as the device, a check runs on any machine. It then tests only its own code.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import torch

from benchmarks import rounds, sides
from clients.exact.backbones import load_backbone
from clients.local import gpu
from clients.protocol.data_settings import FinetuneSettings
from fugas_app.operations import commands
from fugas_app.settings.job import RequestSpec
from fugas_app.store.files import sha256_of
from fugas_app.store.integrity import read_receipt
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import INITIAL, PhaseFolder
from fugas_app.store.tensors import read_model

PRESET = "digits-traced"
SETTINGS = {"train.measure-every": 0, "unlearn.measure-every": 0, "unlearn.rounds": 3}
SETTINGS |= {"record.sums": True, "audit.relapse-rounds": 0, "audit.max-accuracy-drop": 1}
CNN = {"model": "cnn-small", "data.train-size": 640, "train.rounds": 6, "train.epochs": 1}
CNN |= {"train.rate": 0.03}  # At the preset's rate, its training magnifies every rounding error.
MODELS: dict[str, dict[str, Any]] = {"mlp": {"model": "mlp"}, "cnn-small": CNN}
"""The settings of the federations on which the two devices are compared."""
REPEATED_MODELS = ("cnn-small", "resnet18-cifar")
SHORT = {"train.rounds": 2}
"""Rounding errors grow with every step, so two trainings stay close for a few rounds only."""

TOLERANCE = 0.05
"""How far the device may end from the CPU, as a share of the change in the weights."""
AUDIT_TOLERANCES = {"accuracy": 0.01, "forget_accuracy": 0.01, "mia_auc": 0.01, "tracer_z": 0.1}
"""How far two devices' measures of the very same weights may differ."""


class Finding(NamedTuple):
    """One thing that a check measured, and whether it is as it should be."""

    holds: bool
    text: str


@contextmanager
def _quietly() -> Iterator[None]:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        yield


def _without_tf32() -> AbstractContextManager[Any]:
    """Recent GPUs round a convolution's inputs to 10 bits, which would hide a real difference."""
    return mock.patch.object(gpu, "repeatable", partial(gpu.repeatable, tf32=False))


@dataclass(frozen=True)
class Runs:
    """Makes the runs that the checks compare, in a folder that all checks share."""

    device: str
    folder: Path
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Settings that replace the usual ones, to make the runs smaller."""

    def settings(self, device: str, **changes: Any) -> dict[str, Any]:
        """Return the settings of a run on `device`, to go on top of the preset's."""
        return {**SETTINGS, **changes, **self.changes, "device": device}

    def new_folder(self) -> Path:
        """Make an empty folder for one run."""
        return Path(tempfile.mkdtemp(dir=self.folder))

    def train(self, device: str, preset: str = PRESET, **changes: Any) -> Path:
        """Train a new federation in this process, and return its folder."""
        out = self.new_folder()
        settings = self.settings(device, out=str(out), **changes)
        with _quietly():
            commands.train(preset, settings, None, in_process=True, report=False)
        return out

    def trained_on_cpu(self, model: str) -> Path:
        """Return a federation that both devices can start from. Only the first call trains it."""
        out = self.folder / f"trained-{model}"
        if not out.exists():
            self.train("cpu", **MODELS[model]).rename(out)
        return out

    def forget(self, device: str, trained: Path, method: str) -> tuple[Path, dict[str, Any]]:
        """Forget client 0 in a copy of a federation. Returns that copy, and the receipt."""
        out = Path(shutil.copytree(trained, self.new_folder(), dirs_exist_ok=True))
        request = {"target": RequestSpec(clients=("0",)), "method": method, "keep_old": True}
        job = commands.request_job(
            out, {"device": device}, None, in_process=True, report=False, **request
        )
        with _quietly():
            commands.forget(job)
        return out, read_receipt(out, load_manifest(out).ledger[-1])


def _current(out: Path) -> PhaseFolder:
    return PhaseFolder(out / str(load_manifest(out).current))


def _ran_on(device: str, out: Path, what: str) -> Finding:
    """Without this, a run that fell back to the CPU would agree with the CPU perfectly."""
    used = {row["device"] for row in _current(out).rows() if "device" in row}
    return Finding(used == {device}, f"{what}: the clients worked on {', '.join(sorted(used))}")


def _agreement(start: Path, on_cpu: Path, on_device: Path, model: str) -> Finding:
    before, expected, found = (
        np.concatenate([array.ravel() for array in read_model(file, trainable_only=True)])
        for file in (start, _current(on_cpu).model, _current(on_device).model)
    )
    share = np.linalg.norm(found - expected) / np.linalg.norm(expected - before)
    return Finding(
        bool(share <= TOLERANCE),
        f"{model}: the weights differ from the CPU's by {share:.3%} of their change "
        f"(at most {TOLERANCE:.0%})",
    )


def _same_bits(first: Path, second: Path, what: str) -> Finding:
    same = sha256_of(_current(first).model) == sha256_of(_current(second).model)
    return Finding(same, f"{what}: the weights {'are the same' if same else 'differ'}, bit for bit")


def training(runs: Runs) -> Iterator[Finding]:
    """Train from the same weights on the CPU and on the device, and compare where they end."""
    for model in MODELS:
        on_cpu = runs.train("cpu", **MODELS[model] | SHORT)
        with _without_tf32():
            on_device = runs.train(runs.device, **MODELS[model] | SHORT)
        yield _ran_on(runs.device, on_device, model)
        yield _agreement(on_cpu / INITIAL, on_cpu, on_device, model)


def unlearning(method: str, runs: Runs) -> Iterator[Finding]:
    """Forget one client of the same model on the CPU and on the device, and compare the results."""
    for model in MODELS:
        trained = runs.trained_on_cpu(model)
        on_cpu, _ = runs.forget("cpu", trained, method)
        with _without_tf32():
            on_device, _ = runs.forget(runs.device, trained, method)
        yield _ran_on(runs.device, on_device, model)
        yield _agreement(_current(trained).model, on_cpu, on_device, model)


def audit(runs: Runs) -> Iterator[Finding]:
    """Compare two receipts: their measures of the model before a request, and their verdicts."""
    for model in MODELS:
        trained = runs.trained_on_cpu(model)
        _, on_cpu = runs.forget("cpu", trained, "fugas-undo")
        out, on_device = runs.forget(runs.device, trained, "fugas-undo")
        yield _ran_on(runs.device, out, model)
        for column, tolerance in AUDIT_TOLERANCES.items():
            expected, found = (receipt["audit"][0][column] for receipt in (on_cpu, on_device))
            yield Finding(
                abs(found - expected) <= tolerance,
                f"{model}: {column} is {found:.3f}, and {expected:.3f} on the CPU "
                f"(at most {tolerance} apart)",
            )
        expected, found = (
            " → ".join(row["verdict"] for row in receipt["audit"])
            for receipt in (on_cpu, on_device)
        )
        yield Finding(found == expected, f"{model}: {found}, and {expected} on the CPU")


def repeat(runs: Runs) -> Iterator[Finding]:
    """Train and forget twice on the device, with augmentation, and compare the bits."""
    for model in REPEATED_MODELS:
        changes = CNN | SHORT | {"model": model, "data.augment": "crop,flip"}
        first, second = (runs.train(runs.device, **changes) for _ in range(2))
        yield _ran_on(runs.device, first, model)
        yield _same_bits(first, second, f"{model}, trained twice")
        for method in ("fugas", "fugas-undo", "fast-retrain"):
            once, again = (runs.forget(runs.device, first, method)[0] for _ in range(2))
            yield _same_bits(once, again, f"{model}, {method} twice")


def _tiny_models(folder: Path) -> tuple[str, str]:
    """Save a language model and an image model with random weights, and return their names."""
    import tokenizers
    import transformers

    vocabulary = {str(word): word for word in range(100)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    text, pictures = folder / "text", folder / "pictures"
    torch.manual_seed(0)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(
        text
    )
    sizes = {"vocab_size": 100, "n_embd": 128, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(text)
    transformers.ResNetModel(transformers.ResNetConfig(depths=[1] * 4)).save_pretrained(pictures)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 64}).save_pretrained(pictures)
    return f"hf:{text}", f"hf:{pictures}"


def _texts(count: int) -> list[str]:
    rng = np.random.default_rng(0)
    return [" ".join(map(str, rng.integers(1, 100, rng.integers(8, 16)))) for _ in range(count)]


def features(runs: Runs, count: int = 512) -> Iterator[Finding]:
    """Compare an exact head's features with the CPU's, and with those among other samples."""
    pictures = list(np.random.default_rng(0).random((count, 32, 32, 3), np.float32))
    for model, samples in zip(
        _tiny_models(runs.new_folder()), (_texts(count), pictures), strict=True
    ):
        what, is_text = Path(model).name, samples is not pictures
        expected = load_backbone(model, is_text, FinetuneSettings(), "cpu").vectors(samples[:32])
        backbone = load_backbone(model, is_text, FinetuneSettings(), runs.device)
        found = np.stack(backbone.vectors(samples))
        error = np.abs(found[:32] - expected).max() / np.abs(expected).max()
        yield Finding(error < 1e-4, f"{what}: features are within {error:.0e} of the CPU's")
        same = np.array_equal(backbone.vectors(samples[::-3]), found[::-3])
        yield Finding(
            same, f"{what}: other samples change {'none' if same else 'some'} of their bits"
        )


def language(runs: Runs) -> Iterator[Finding]:
    """Fine-tune a language model with LoRA and forget a client, twice, and compare the bits."""
    folder = runs.new_folder()
    (folder / "texts.csv").write_text("\n".join(["text", *_texts(120)]))
    changes = {
        "model": _tiny_models(folder)[0],
        "data.path": str(folder / "texts.csv"),
        "clients": 3,
    }
    changes |= {"preset": "language", "data.split": "iid", "canaries.count": 4}
    changes |= {"public-weights": True} | SHORT
    first, second = (runs.train(runs.device, **changes) for _ in range(2))
    yield _ran_on(runs.device, first, "a language model")
    yield _same_bits(first, second, "trained twice")
    once, again = (runs.forget(runs.device, first, "fast-retrain")[0] for _ in range(2))
    yield _same_bits(once, again, "fast-retrain twice")


def sharing(runs: Runs, workers: int = rounds.WORKERS) -> Iterator[Finding]:
    """Train ten clients in Ray workers that share one GPU, and compare with one process."""
    changes = CNN | {"clients": 10}
    actors: set[int] = set()

    def count_actors(processes: list[psutil.Process], _: int) -> None:
        actors.update(p.pid for p in processes if "ray::ClientAppActor" in " ".join(p.cmdline()))

    out = runs.new_folder()
    settings = runs.settings(runs.device, workers=workers, gpus=1, **changes)
    rows = sides.train(settings, PRESET, watch=count_actors, out=out)
    missing = {client for row in rows for client in row.get("missing", ())}
    yield Finding(len(actors) == workers, f"{len(actors)} Ray workers ran ({workers} should)")
    yield Finding(not missing, f"{10 - len(missing)} of 10 clients took part in every round")
    yield _ran_on(runs.device, out, "in Ray")
    yield _same_bits(out, runs.train(runs.device, **changes), "in Ray and in one process")


def speed(runs: Runs, images: int = 50_000, count: int = 6) -> Iterator[Finding]:
    """Time `count` rounds of cnn4 beside the stock app's. The first only warms up."""
    data = runs.new_folder() / "images.npz"
    sides.write_stand_in(data, images)
    settings = {"model": "cnn4", "train.rounds": count, "device": runs.device, "gpus": 1}
    rows = rounds.simulate(data, settings)
    used = {row["device"] for row in rows}
    ours = np.diff(sides.ends_of(rows)).tolist()
    yield Finding(
        used == {runs.device},
        f"a cnn4 round of 10 clients, {images:,} images and {rounds.WORKERS} workers on "
        f"{', '.join(sorted(used))}: {sides.spread(ours, ' s')}",
    )
    stock = np.diff(rounds.simulate_stock(data, count, runs.device)).tolist()
    yield Finding(
        len(stock) == len(ours),
        f"stock Flower: {sides.spread(stock, ' s')}, "
        f"which is {np.median(stock) / np.median(ours):.2f} times as long",
    )


CHECKS: dict[str, Callable[[Runs], Iterator[Finding]]] = {
    "training": training,
    "fugas": partial(unlearning, "fugas"),
    "fugas-undo": partial(unlearning, "fugas-undo"),
    "audit": audit,
    "repeat": repeat,
    "features": features,
    "language": language,
    "sharing": sharing,
    "speed": speed,
}


def main(device: str, folder: str, name: str) -> int:
    """Run one check, print each of its findings, and return the exit status."""
    status = 0
    for finding in CHECKS[name](Runs(device, Path(folder).resolve())):
        print(f"{'ok   ' if finding.holds else 'WRONG'} {finding.text}", flush=True)
        if not finding.holds:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
