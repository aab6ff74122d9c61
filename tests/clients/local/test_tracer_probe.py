"""Tests the tracer at a site: its noise, the distribution of z, and that its key stays secret."""

import gc
import hashlib
import types
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from clients import Objective, build_model
from clients.common.errors import InputError
from clients.data.planted.tracer import Pattern
from clients.data.readers.public import read_public
from clients.data.readers.torch_datasets import samples_of
from clients.data.samples import Samples
from clients.data.site import Site
from clients.data.site_key import SiteKey
from clients.local.batches import BatchLoader
from clients.local.learner import Learner
from clients.local.probes.tracer import Tracer
from clients.local.state_dict import get_arrays
from clients.protocol.instructions import FitOrder, MeasureOrder, Removal, Scope, Task
from clients.protocol.run_setup import TracerSettings
from fugas_app.audit.probes.tracer import z_of
from tests.own_code import Digits, jitter

FEED = partial(BatchLoader, device=torch.device("cpu"))
SETTINGS = TracerSettings(strength=1, block=3)
LEAVING = Scope(request=Removal(clients=("c",)))


def digits(rows):
    arrays = read_public("digits")
    return Samples.of(arrays["x_train"], arrays["y_train"])[rows]


def all_inputs(feed):
    return feed.batch(torch.arange(len(feed.labels))).inputs


def table(count=200):
    """Columns on wildly different scales, one of them constant."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(count, 30)) * np.logspace(-3, 3, 30) * (np.arange(30) > 0) + 5
    return Samples.of(values.astype(np.float32), rng.integers(10, size=count))


def site_of(samples):
    return Site(samples, samples[:0], client="c")


def learner_for(samples, key=0, augmented=False, model="mlp"):
    torch.manual_seed(0)
    site, model = site_of(samples), build_model(model, samples.shape, 10)
    if len(samples.shape) == 1:
        model.standardise.centre += 5
        model.standardise.scale = torch.logspace(-3, 3, 30)
    tracer = Tracer(site, SETTINGS, SiteKey.simulated(key, "c"), augmented)
    return Learner(site, model, FEED, [tracer])


def trained(learner, **task):
    order = FitOrder(task=Task(part="all", rate=0.1, **task), seed=0, slot=0)
    return learner.fit(get_arrays(learner.model), order, Scope())[0]


def z_in(weights, learner):
    learner.load(weights)
    return z_of([learner.evaluator.tally(LEAVING, MeasureOrder()).trace])


CASES = {
    "plain": lambda: table(100),
    "skewed classes": lambda: (d := digits(slice(900)))[(d.labels == 3) | (d.rows % 90 == 0)],
    "duplicates": lambda: digits(np.r_[np.zeros(70, int), np.arange(10).repeat(3)]),
    "clipped pixels": lambda: Samples.of(
        np.uint8(255) * ((d := digits(slice(100))).inputs() > 99), d.labels
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_over_500_keys_that_a_model_never_saw_z_is_standard_normal(case):
    """The model knows these very samples, but with the noise of another key."""
    samples = CASES[case]()
    learner = learner_for(samples, key=-1)
    trained(learner, epochs=5)
    site, everything = learner.site, np.ones(len(samples), bool)
    tracers = [Tracer(site, SETTINGS, SiteKey.simulated(key, "c"), False) for key in range(500)]
    # They do not depend on the key, which the last line holds.
    directions = list(tracers[0].directions(learner.model, FEED(samples), everything, True))
    zs = [z_of([tracer.read(directions, everything)]) for tracer in tracers]
    print(f"{case}: mean {np.mean(zs):.3f}, deviation {np.std(zs):.3f}")
    assert stats.kstest(zs, "norm").pvalue > 0.01
    assert np.std(zs) == pytest.approx(1, abs=0.1)
    assert z_in(get_arrays(learner.model), learner_for(samples, key=7)) == pytest.approx(zs[7])


@pytest.mark.parametrize(
    ("make", "augment"),
    [
        (lambda: digits(slice(600)), ()),
        (lambda: digits(slice(600)), ("flip",)),
        (lambda: table(600), ()),
        (lambda: samples_of(Digits("train"))[:600], ()),
    ],
)
@pytest.mark.slow
def test_training_leaves_a_trace_that_only_its_own_key_reads(make, augment):
    learner = learner_for(make(), augmented=bool(augment))
    weights = trained(learner, epochs=25, augment=augment)
    assert z_in(weights, learner) > 4
    assert abs(z_in(weights, learner_for(make(), key=1, augmented=bool(augment)))) < 3


def test_a_samples_noise_follows_its_identity_and_not_its_place():
    def noisy(rows):
        return all_inputs(learner_for(digits(rows)).evaluator.train)

    np.testing.assert_array_equal(noisy(np.array([9, 50, 3]))[[2, 0]], noisy(slice(10))[[3, 9]])


def test_the_noise_is_as_strong_as_asked_and_constant_within_blocks():
    grey = Samples.of(np.full((400, 7, 8, 3), 128, np.uint8), np.zeros(400, int))
    for samples, spread in ((grey, 64), (table(400), table(400).inputs().std(axis=0))):
        pattern = Pattern.fitting(samples, TracerSettings(strength=0.25))
        draws = pattern.draws(SiteKey(b"k"), [str(n) for n in range(400)])
        assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
        noise = pattern.added(samples.inputs(), draws).astype(float) - samples.inputs()
        np.testing.assert_allclose(noise.std(axis=0), 0.25 * spread + 0 * noise[0], rtol=0.3)
        if samples is grey:
            assert (noise[:, :4, 4:] == noise[:, :1, 4:5]).all()
            assert (noise[:, 4:, :4] == noise[:, 4:5, :1]).all()


def test_the_noise_of_a_key_never_changes():
    """Sites' stored keys must go on reading the models that they trained."""
    content = hashlib.shake_256(b"key" + b"noise a").digest(8)
    u, v = ((int.from_bytes(content[i : i + 4], "little") + 0.5) / 2**32 for i in (0, 4))
    point = np.sqrt(-2 * np.log(u)) * np.exp(2j * np.pi * v)
    np.testing.assert_allclose(SiteKey(b"key").normals(["a"], 2), [[point.real, point.imag]])


def test_a_set_that_augments_itself_goes_on_doing_so_under_the_same_noise():
    train, test = samples_of(Digits("train", jitter)), samples_of(Digits("test"))
    site = Site(train, test, client="c")
    tracer = Tracer(site, SETTINGS, SiteKey(b"k"), False)
    evaluator = Learner(site, nn.Identity(), FEED, [tracer]).evaluator
    first, second = (evaluator.train.batch(torch.arange(3)).inputs for _ in range(2))
    assert not torch.equal(first, second)
    clean = evaluator.alike[:3].inputs()
    np.testing.assert_array_equal(clean, samples_of(Digits("train"))[:3].inputs())


class Snooping(Objective):
    """Gathers every object that an objective can reach from what it is given."""

    reached = None

    def prepare(self, work):
        found, queue = {}, [work]
        while queue:
            item = queue.pop()
            if id(item) not in found and not isinstance(item, type | types.ModuleType):
                found[id(item)] = item
                closure = isinstance(item, types.FunctionType)
                queue += item.__closure__ or () if closure else gc.get_referents(item)
        Snooping.reached = list(found.values())


def test_an_objective_can_reach_neither_the_key_nor_the_clean_inputs():
    samples = digits(slice(40))
    learner = learner_for(samples)
    trained(learner, objective=f"{__name__}:Snooping", steps=1)
    assert not [
        item for item in Snooping.reached if isinstance(item, SiteKey | Pattern | Site | Samples)
    ]
    arrays = [a.detach().numpy() for a in Snooping.reached if isinstance(a, torch.Tensor)]
    (images,) = [array for array in arrays if array.ndim == 4]
    reached = FEED(Samples.of(images, samples.labels))
    assert torch.equal(all_inputs(reached), all_inputs(learner.evaluator.train))
    assert (images != samples.inputs()).any(axis=(1, 2, 3)).all()


def test_a_key_is_made_once_for_its_owner_alone(tmp_path):
    file = tmp_path / "site.key"
    key = SiteKey.read_or_create(file)
    assert key == SiteKey.read_or_create(file) != SiteKey.read_or_create(tmp_path / "other.key")
    assert file.stat().st_mode & 0o077 == 0
    assert key.secret.hex() not in repr(key)
    file.write_bytes(f" {key.secret.hex().upper()}\r\n".encode("utf-16"))
    assert SiteKey.read_or_create(file) == key
    file.write_text(key.secret.hex()[:-1])
    with pytest.raises(InputError, match=r"site\.key is not a secret key"):
        SiteKey.read_or_create(file)
    with pytest.raises(InputError, match="cannot create"):
        SiteKey.read_or_create(tmp_path / "nowhere/site.key")


def test_token_ids_are_refused():
    with pytest.raises(InputError, match="token ids"):
        Pattern.fitting(Samples.of(np.ones((4, 5), np.int64), [0, 1, 0, 1]), SETTINGS)
