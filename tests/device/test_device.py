"""Tests, without a GPU, what only a GPU or a large machine would show."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from clients import node
from clients.data.samples import Samples
from clients.exact import backbones
from clients.local import batches
from clients.local.evaluator import Evaluator
from clients.protocol.schema import Schema
from fugas_app.launch.submit import federation_config
from fugas_app.operations.preflight import count_gpus, workers_per_gpu
from fugas_app.settings.loading import build_settings
from tests.support import CLASSIFIER_METHODS, ROOT, TINY, Recorder, run


@pytest.mark.slow
def test_every_method_keeps_to_its_device_and_no_step_waits_for_the_host(tmp_path):
    command = [sys.executable, Path(__file__).with_name("fake_gpu.py"), tmp_path]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    strict, finished, *counts = subprocess.check_output(command, env=env, text=True).splitlines()
    assert "mixes devices" in strict
    assert int(finished) == len(CLASSIFIER_METHODS) + 1
    (waits, operations), (more_waits, more_operations) = (map(int, c.split()) for c in counts)
    assert more_operations > operations
    assert more_waits == waits > 0


def test_a_gpu_that_ray_hides_from_the_clients_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr("clients.local.batches.choose_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr("fugas_app.rounds.runner.has_gpu", lambda: True)
    run("train", tmp_path, TINY, reporter=(reporter := Recorder()))
    assert ["client-resources-num-gpus" in warning for warning in reporter.warnings] == [True]


def test_a_head_without_a_gpu_can_ask_for_its_clusters():
    settings = build_settings(None, {"gpus": 2, "clients": 10})
    config = federation_config(settings, cpus=16, gpus=count_gpus(settings), own_ray=False)
    assert "client-resources-num-gpus=0.2" in config


def test_no_more_workers_start_than_flower_feeds():
    config = federation_config(build_settings(None, {"clients": 500}), cpus=128, gpus=0)
    assert "init-args-num-cpus=32" in config


def test_a_worker_lets_go_of_other_clients_data_when_it_holds_much(tmp_path, monkeypatch):
    held, learners = [], node._learners
    monkeypatch.setattr(Evaluator, "bytes_on_gpu", lambda self: 0.6 * batches.MOST_BYTES_ON_GPU)
    monkeypatch.setattr(node, "_is_on_gpu", lambda setup: True)
    build = node.build_learner

    def counting(node_config, setup, marked):
        held.append(len(learners(setup)))
        return build(node_config, setup, marked)

    monkeypatch.setattr(node, "build_learner", counting)
    run("train", tmp_path, TINY | {"clients": 6})
    assert max(held) == 1


@pytest.mark.parametrize(("gibibytes", "workers"), [(80, 8), (16, 4), (6, 1), (2, 1)])
def test_only_as_many_workers_share_a_card_as_their_models_fit(monkeypatch, gibibytes, workers):
    card = SimpleNamespace(total_memory=gibibytes << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    settings = build_settings(None, {"model": "resnet18-cifar"})
    schema = Schema(classes=("a", "b"), shape=(3, 32, 32))
    setup = settings.setup(0, 10).model_copy(update={"agreed": schema})
    config = federation_config(settings, 16, 1, per_gpu=workers_per_gpu(settings, setup))
    assert f"init-args-num-cpus={workers} " in config


def test_data_that_is_too_large_for_the_card_stays_on_the_host(monkeypatch):
    samples = Samples.of(np.ones((100, 8), np.float32), [0, 1] * 50)
    monkeypatch.setattr(batches, "MOST_BYTES_ON_GPU", 1600)
    loaders = [batches.BatchLoader(samples[:count], torch.device("meta")) for count in (50, 51)]
    assert [loader.bytes_on_gpu for loader in loaders] == [1600, 0]
    assert {loader.batch(torch.arange(3)).inputs.device.type for loader in loaders} == {"meta"}


def test_a_samples_place_in_a_batch_does_not_depend_on_the_other_samples(monkeypatch):
    monkeypatch.setitem(backbones.BATCH_SIZES, "cpu", 8)

    def forward(batch):
        assert len(batch) == 8
        return torch.stack([batch.sum(dim=1), torch.arange(8)], dim=1)

    backbone = backbones.Backbone(None, torch.tensor, forward, {}, torch.device("cpu"))
    samples = [[number] * (1 + number % 3) for number in range(60)]
    together = np.stack(backbone.vectors(samples))
    assert together[:, 0].tolist() == list(map(sum, samples))
    assert together.tolist() == [backbone.vectors([one])[0].tolist() for one in samples]
