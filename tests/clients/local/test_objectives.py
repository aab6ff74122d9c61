"""Tests the clients' forgetting losses and training steps against their formulas."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from clients.data.samples import Samples
from clients.local.batches import Batch, BatchLoader, Shard
from clients.local.objectives import LocalWork, build_objective
from clients.local.objectives.pgd import distance
from clients.local.objectives.preference import preference_loss
from clients.local.training import train
from clients.protocol.instructions import REFERENCE, Task

CPU = torch.device("cpu")


def work_for(kept=0, reference=False, count=64, device=CPU):
    torch.manual_seed(0)
    inputs = np.random.default_rng(0).normal(size=(count, 5)).astype(np.float32)
    feed = BatchLoader(Samples.of(inputs, inputs[:, :3].argmax(axis=1)), device)
    model, keep = nn.Linear(5, 3).to(device), np.arange(count) < kept
    others = {REFERENCE: copy.deepcopy(model)} if reference else {}
    generator = torch.Generator().manual_seed(0)
    return LocalWork(
        model, Shard.of(feed, ~keep), Shard.of(feed, keep), 0.01, 16, generator, others
    )


def loss_at(name, logits, label, reference=None, **options):
    """An objective's value for a model whose logits are its inputs."""
    objective, work = build_objective(name, options), work_for()
    work.references = {REFERENCE: lambda _: torch.tensor([reference])} if reference else {}
    objective.prepare(work)
    return float(
        objective.loss(nn.Identity(), Batch(torch.tensor([logits]), torch.tensor([label])))
    )


@given(st.integers(0, 2**32), st.floats(-3, 4), st.floats(0.05, 20))
def test_the_forgetting_gradient_is_bounded(seed, power, tau):
    generator = torch.Generator().manual_seed(seed)
    output, reference = torch.randn(2, 8, 10, generator=generator, dtype=torch.float64)
    output = (output * 10**power).requires_grad_()
    preference_loss(output, reference, None, tau).sum().backward()
    bound = reference.norm(dim=1) / tau
    assert (output.grad.norm(dim=1) <= bound * (1 + 1e-9)).all()
    slope = torch.sigmoid((output * reference).sum(dim=1) / tau)
    torch.testing.assert_close(output.grad.norm(dim=1), slope * bound, atol=1e-6, rtol=1e-6)


def softplus(value):
    return math.log1p(math.exp(value))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("cross-entropy", {}, -math.log(0.75)),
        ("ascent", {}, math.log(0.75)),
        ("unlearning-cross-entropy", {}, -math.log(1 - 0.375)),
        (  # The teacher's (0, ln 4) stays as it is, since the label's logit is the least already.
            "clients.local.objectives.simple:QuasiCompetentTeacher",
            {},
            0.2 * math.log(0.2 / 0.75) + 0.8 * math.log(0.8 / 0.25),
        ),
        ("negative-preference", {"tau": 2}, softplus((0.75 * 0.2 + 0.25 * 0.8) / 2)),
        ("negative-preference", {"output": "logits", "negative": "label"}, softplus(math.log(3))),
        ("negative-preference", {"negative": "label"}, softplus(0.75)),
        ("negative-preference", {"positive": "uniform"}, softplus(0.35 - 0.5)),
        (
            "negative-preference",
            {"positive": "augmented", "negative": "label"},
            softplus(0.75 - 0.35),
        ),
    ],
)
def test_losses_by_hand(name, options, expected):
    # The model's probabilities are (¾, ¼), and the reference's (⅕, ⅘).
    value = loss_at(name, [math.log(3), 0.0], 0, [0.0, math.log(4)], **options)
    assert value == pytest.approx(expected, abs=1e-6)


def test_fedquits_teacher_gives_the_label_its_least_logit():
    name = "clients.local.objectives.simple:QuasiCompetentTeacher"
    value = loss_at(name, [0.0, 0.0, 0.0], 0, [9.0, 0.0, math.log(2)])
    assert value == pytest.approx(sum(p * math.log(3 * p) for p in (0.25, 0.25, 0.5)), abs=1e-6)


def test_pgds_authors_stop_at_the_first_step_beyond_their_distance():
    def squared_distance(steps):
        work = work_for(reference=True)
        work.references |= dict.fromkeys(("centre", "own"), work.references[REFERENCE])
        name = "clients.local.objectives.pgd:AscentToDistance"
        task = Task(part="forget", rate=0.02, batch_size=16, steps=steps)
        _, processed = train(work, build_objective(name, {"stop_distance": 0.1}), task)
        return float(distance(work.model, work.references[REFERENCE])) ** 2, processed // 16

    far, steps = squared_distance(500)
    assert squared_distance(steps - 1)[0] <= 0.1 < far


def test_random_labels_are_uniform():
    torch.manual_seed(0)
    logits = torch.zeros(6000, 3, requires_grad=True)
    batch = Batch(logits, torch.zeros(6000, dtype=torch.long))
    build_objective("random-labels", {}).loss(nn.Identity(), batch).backward()
    shares = torch.bincount(logits.grad.argmin(dim=1)) / 6000
    torch.testing.assert_close(shares, torch.full((3,), 1 / 3), atol=0.03, rtol=0)


def test_a_lone_last_sample_joins_the_batch_before_it():
    assert [len(batch.labels) for batch in work_for(count=33).samples.in_order(16)] == [16, 17]


def test_pgd_stays_in_its_ball_and_reaches_its_edge():
    work = work_for(reference=True)
    pgd = build_objective("bounded-ascent", {"stop_accuracy": 0})
    train(work, pgd, Task(part="forget", rate=1, epochs=20))
    assert float(distance(work.model, work.references[REFERENCE])) == pytest.approx(
        float(pgd.radius), rel=1e-5
    )
    # A fresh weight is uniform in ±1/√5, so its mean square is 1/15.
    squares = sum(
        float(p.detach().square().sum()) + p.numel() / 15
        for p in work.references[REFERENCE].parameters()
    )
    assert float(pgd.radius) == pytest.approx(math.sqrt(squares / 3), rel=0.15)


def test_pgd_clips_and_stops_once_accuracy_is_low():
    work = work_for(reference=True)
    pgd = build_objective("bounded-ascent", {"stop_accuracy": 1, "clip": 0.01})
    _, processed = train(work, pgd, Task(part="forget", rate=1, batch_size=16, epochs=20))
    assert processed == 16
    assert float(distance(work.model, work.references[REFERENCE])) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("kept", [0, 32])
def test_fedbu_penalty_holds_the_weights_back(kept):
    def moved(beta):
        work = work_for(kept, reference=True)
        train(
            work,
            build_objective("weighted-erasure", {"beta": beta}),
            Task(part="forget", rate=0.01, steps=6),
        )
        return float(distance(work.model, work.references[REFERENCE]))

    assert moved(beta=0.3) < 0.9 * moved(beta=0)


def test_fedbu_loss_follows_its_formula():
    work = work_for(kept=16, count=32)
    fedbu = build_objective("weighted-erasure", {"alpha": 2, "beta": 0.5, "gamma": 3})
    fedbu.prepare(work)
    work.model.bias.data += 0.1
    (forget,), (keep,) = work.samples.in_order(16), work.kept.in_order(16)
    losses = [nn.functional.cross_entropy(work.model(b.inputs), b.labels) for b in (keep, forget)]
    slopes = [torch.autograd.grad(loss, work.model.bias, retain_graph=True)[0] for loss in losses]
    expected = 2 * (losses[0] - 3 * losses[1]) + 0.5 * (0.1 * (slopes[0] / slopes[1]).abs()).sum()
    torch.testing.assert_close(fedbu.loss(work.model, forget), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["cross-entropy", "negative-preference", "weighted-erasure"])
def test_cuda_agrees_with_the_cpu(name):
    cpu, gpu = work_for(kept=16), work_for(kept=16, device=torch.device("cuda"))
    for work in (cpu, gpu):
        train(work, build_objective(name, {}), Task(rate=0.01, epochs=2))
    assert float(distance(cpu.model, gpu.model.cpu())) < 1e-3


def test_steps_never_read_a_value_back_from_the_device():
    """On the meta device, any read that would make a GPU wait raises. Only the last may."""
    work, steps = work_for(device=CPU), []
    work.model.to("meta")
    inputs = np.zeros((64, 5), np.float32)
    feed = BatchLoader(Samples.of(inputs, np.arange(64) % 3), torch.device("meta"))
    work.samples = Shard.of(feed, np.ones(64, bool))
    objective = build_objective("negative-preference", {})
    objective.after_step = lambda model: steps.append(1)
    with pytest.raises(RuntimeError, match="meta"):
        train(work, objective, Task(batch_size=16, epochs=2))
    assert len(steps) == 8
