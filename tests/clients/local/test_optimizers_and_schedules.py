"""Tests the optimizers and schedules against torch's own, and the augmentation."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.optim import SGD, AdamW, lr_scheduler

from clients import build_model
from clients.local.objectives import build_objective
from clients.local.training import Augmenter, train
from strategies import Recipe, Task
from tests.clients.local.test_objectives import work_for


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SGD, {}),
        (SGD, {"momentum": 0.9}),
        (SGD, {"momentum": 0.5, "weight_decay": 0.1}),
        (AdamW, {"weight_decay": 0}),
        (AdamW, {"weight_decay": 0.3}),
    ],
)
def test_two_hundred_steps_have_the_bits_of_torchs_own_class(kind, options, clip):
    work, twin = work_for(), work_for()
    for side in (work, twin):
        side.model.unused = nn.Parameter(torch.ones(2))
    task = Task(optimizer=kind.__name__.lower(), batch_size=16, steps=200, clip=clip, **options)
    train(work, build_objective("cross-entropy", {}), task)
    optimizer = kind(twin.model.parameters(), lr=task.rate, **options)
    for batch in twin.samples.batches(16, twin.generator, 200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin.model(batch.inputs), batch.labels).backward()
        if clip:
            nn.utils.clip_grad_norm_(twin.model.parameters(), clip)
        optimizer.step()
    torch.testing.assert_close(work.model.state_dict(), twin.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [SGD, AdamW])
def test_fedprox_trains_as_its_term_in_the_loss_does(kind):
    work, twin = work_for(), work_for()
    task = Task(optimizer=kind.__name__.lower(), batch_size=16, steps=30, proximal=2)
    train(work, build_objective("cross-entropy", {}), task)
    start = parameters_to_vector(twin.model.parameters()).detach()
    optimizer = kind(twin.model.parameters(), lr=task.rate, weight_decay=0)
    for batch in twin.samples.batches(16, twin.generator, 30):
        optimizer.zero_grad()
        distance = (parameters_to_vector(twin.model.parameters()) - start).square().sum()
        loss = nn.functional.cross_entropy(twin.model(batch.inputs), batch.labels)
        (loss + task.proximal / 2 * distance).backward()
        optimizer.step()
    torch.testing.assert_close(work.model.state_dict(), twin.model.state_dict())


def test_bfloat16_computes_in_it_and_ends_near_float32s_weights():
    models, computed = {}, {}
    for precision in ("float32", "bfloat16"):
        work, seen = work_for(), computed.setdefault(precision, set())
        work.model.register_forward_hook(lambda _, __, logits, seen=seen: seen.add(logits.dtype))
        train(work, build_objective("cross-entropy", {}), Task(steps=50, precision=precision))
        models[precision] = work.model.state_dict()
    assert computed == {"float32": {torch.float32}, "bfloat16": {torch.bfloat16}}
    assert (models["float32"]["weight"] - work_for().model.weight).abs().max() > 0.3
    torch.testing.assert_close(models["bfloat16"], models["float32"], rtol=0, atol=0.003)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize(
    ("options", "scheduler"),
    [
        ({"rate_decay": 0.9}, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        ({"schedule": "cosine", "horizon": 12}, lambda o: lr_scheduler.CosineAnnealingLR(o, 12)),
    ],
)
def test_schedules_are_torchs(options, scheduler):
    theirs = scheduler(SGD([nn.Parameter(torch.ones(1))], lr=0.3))
    for number in range(1, 13):
        ours = Recipe(rate=0.3, **options).in_round(number).rate
        assert ours == pytest.approx(theirs.get_last_lr()[0])
        theirs.step()


@pytest.mark.parametrize(
    ("kinds", "variants"), [(["crop"], 15), (["flip"], 2), (["crop", "flip"], 30)]
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_each_sample_gets_its_own_draw_of_every_crop_and_mirror_image(kinds, variants, dtype):
    images = torch.randint(1, 256, (600, 8, 16, 3), generator=torch.manual_seed(0)).to(dtype)
    result = Augmenter(kinds, torch.Generator().manual_seed(0))(images)
    padded = nn.functional.pad(images, (0, 0, 2, 2, 1, 1))
    crops = [padded[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    crops = crops if "crop" in kinds else [images]
    crops += [crop.flip(2) for crop in crops] if "flip" in kinds else []
    matches = torch.stack([(result == crop).flatten(1).all(dim=1) for crop in crops])
    assert (matches.sum(dim=0) == 1).all()
    assert len(crops) == variants
    assert matches.sum(dim=1).min() > 200 / variants


def test_augmentation_stays_on_the_device():
    images = torch.empty(4, 8, 8, 3, dtype=torch.uint8, device="meta")
    assert Augmenter(["crop", "flip"], torch.Generator())(images).is_meta


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28)])
def test_the_cifar_resnet_keeps_no_statistics_and_no_early_stride(shape):
    model = build_model("resnet18-cifar", shape, 10)
    assert model(torch.zeros(1, *shape)).shape == (1, 10)
    assert not list(model.buffers())
    assert {m.num_groups for m in model.modules() if isinstance(m, nn.GroupNorm)} == {2}
    assert model.maxpool(model.conv1(torch.zeros(1, *shape))).shape[2:] == shape[1:]
    assert sum(p.numel() for p in model.parameters()) == 11_173_962 - (3 - shape[0]) * 576
