"""`make gpu`, with the CPU in the GPU's place. Each check must pass, and must be able to fail."""

import sys

import pytest
import torch

from benchmarks import gpu, gpu_checks
from clients.local import batches

SMALL = {"data.train-size": 120, "data.test-size": 160, "train.rounds": 2, "train.epochs": 1}
SMALL |= {"clients": 2, "unlearn.rounds": 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return gpu_checks.Runs("cpu", tmp_path_factory.mktemp("gpu"), SMALL | {"model": "mlp"})


@pytest.fixture(autouse=True)
def _one_model(monkeypatch):
    monkeypatch.setattr(gpu_checks, "MODELS", {"mlp": {}})
    monkeypatch.setattr(gpu_checks, "REPEATED_MODELS", ("mlp",))


def wrong(findings):
    findings = list(findings)
    assert findings
    return " ".join(finding.text for finding in findings if not finding.holds)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["training", "fugas", "audit", "repeat"])
def test_the_cpu_agrees_with_itself(runs, name):
    assert not wrong(gpu_checks.CHECKS[name](runs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("training", "weights differ from the CPU's"),
        ("fugas", "weights differ from the CPU's"),
        ("audit", "accuracy is"),
        ("repeat", "differ, bit for bit"),
    ],
)
def test_a_device_that_computes_wrongly_and_is_no_gpu_is_caught(runs, monkeypatch, name, complaint):
    asked, batch, noise = [], batches.BatchLoader.batch, torch.Generator().manual_seed(0)

    def choose_device(name):
        asked.append(name)
        return torch.device("cpu")

    def noisy_batch(self, *arguments):
        found = batch(self, *arguments)
        if asked[-1] == "cuda":
            found.inputs.add_(5 * torch.randn(found.inputs.shape, generator=noise))
        return found

    monkeypatch.setattr(batches, "choose_device", choose_device)
    monkeypatch.setattr(batches.BatchLoader, "batch", noisy_batch)
    said = wrong(gpu_checks.CHECKS[name](gpu_checks.Runs("cuda", runs.folder, runs.changes)))
    assert complaint in said
    assert "the clients worked on cpu" in said


def test_a_check_that_crashes_or_hangs_does_not_keep_the_next_from_running(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "RESERVE", 20)
    codes = {"hangs": "import time; time.sleep(99)", "crashes": "1 / 0", "passes": "print('fine')"}
    commands = {name: [sys.executable, "-c", code] for name, code in codes.items()}
    assert gpu.run_checks(commands, seconds=40.5) == ["hangs", "crashes"]
    said = capsys.readouterr().out
    assert all(text in said for text in ("out of time", "ZeroDivisionError", "passes: passed"))


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no GPU"):
        gpu.main([])
