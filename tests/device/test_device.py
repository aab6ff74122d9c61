"""Tests, without a GPU, what only a GPU or a large machine would show."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from clients import node
from clients.local.evaluator import Evaluator
from fugas_app.launch.submit import federation_config
from fugas_app.operations.preflight import count_gpus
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
    monkeypatch.setattr(Evaluator, "bytes_on_gpu", lambda self: 0.6 * node.MOST_BYTES_ON_GPU)
    build = node.build_learner

    def counting(node_config, setup, marked):
        held.append(len(learners(setup)))
        return build(node_config, setup, marked)

    monkeypatch.setattr(node, "build_learner", counting)
    run("train", tmp_path, TINY | {"clients": 6})
    assert max(held) == 1
