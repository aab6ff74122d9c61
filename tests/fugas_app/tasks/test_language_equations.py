"""The language model's losses and metrics, against their definitions and against transformers."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from clients.common.errors import InputError
from clients.local.batches import Batch
from clients.local.language_model import language_model
from clients.local.objectives.language import GradDiffLoss, NpoLoss, SimNpoLoss
from clients.local.problems.language import Language, token_measures
from clients.local.quantisation import QuantisedLinear, four_bits
from clients.local.state_dict import copy_of
from clients.protocol.data_settings import FinetuneSettings
from clients.protocol.instructions import REFERENCE
from results.tofu import metrics
from strategies import GradDiff, Npo, SimNpo
from tests import tiny_transformers as tiny
from tests.strategies.scripted_clients import Bench

WORDS = ["[UNK]", "[SEP]", *"abcdefgh"]
PROMPTS, ANSWERS = ["a b c", "d", "h g"], ["e f", "a b c d e", "b"]
BATCH = Batch({"prompt": PROMPTS, "text": ANSWERS}, torch.zeros(3))


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def model(request, tmp_path_factory):
    folder = tiny.save_language_model(tmp_path_factory.mktemp("model"), WORDS, request.param)
    model = language_model(folder, FinetuneSettings(mode="lora")).eval()
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@torch.no_grad()
def by_transformers(model):
    """Each answer's L and n, with the prompt masked as transformers has it."""
    sums, lengths = [], []
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True):
        before, after = ([WORDS.index(w) for w in t.split()] for t in (prompt, f"{answer} [SEP]"))
        labels = torch.tensor([[-100] * len(before) + after])
        sums.append(model.network(torch.tensor([before + after]), labels=labels).loss * len(after))
        lengths.append(len(after))
    return np.array(sums), np.array(lengths)


def log_sigmoid(values):
    return -np.log1p(np.exp(-values))


@torch.no_grad()
def test_only_the_answer_counts_and_each_rival_follows_its_equation(model):
    reference = copy.deepcopy(model)
    for name, parameter in reference.named_parameters():
        if "lora_B" in name:
            parameter.zero_()
    (sums, lengths), (original, _) = by_transformers(model), by_transformers(reference)
    assert np.abs(sums - original).min() > 1e-3
    assert float(Language().loss(model, BATCH)) == pytest.approx(sums.sum() / lengths.sum(), 1e-5)
    expected = [
        (GradDiffLoss(), -sums.sum() / lengths.sum()),
        (NpoLoss(beta=0.5), -4 * log_sigmoid(0.5 * (sums - original)).mean()),
        (SimNpoLoss(beta=4, delta=3), -0.5 * log_sigmoid(4 * (sums / lengths - 3)).mean()),
    ]
    for objective, value in expected:
        objective.prepare(SimpleNamespace(references={REFERENCE: reference}, problem=Language()))
        assert float(objective.loss(model, BATCH)) == pytest.approx(value, 1e-4)


@pytest.mark.parametrize("method", [GradDiff, Npo, SimNpo])
def test_gamma_weighs_the_forgetting_update_whatever_optimizer_made_it(method):
    bench = Bench(method(["f"], gamma=3), [np.zeros(2)], {"f": 10, "r": 30})
    assert bench.step(f=[1, 0], r=[0, 1]).tolist() == [3, 1]
    assert not any("gamma" in asked.task.options for asked in bench.asked)


def test_an_answer_that_is_recited_without_its_end_token_counts_as_recited():
    logits = 9.0 * torch.eye(5)[[1, 2, 3, 1]]
    found = token_measures(logits, torch.tensor([1, 2, 3, 4]), ends={4})
    assert (found["accuracy"], found["extraction_strength"], found["weight"]) == (1, 1, 4)
    assert found["min_k"] < 0.01 < 2 < found["loss"]


def test_a_continuation_is_greedy_whatever_the_models_generation_config(model, monkeypatch):
    with torch.no_grad():
        said = [WORDS.index(word) for word in "abc"]
        while len(said) < 12 and WORDS[said[-1]] != "[SEP]":
            said.append(int(model.network(torch.tensor([said])).logits[0, -1].argmax()))
    greedy = " ".join(WORDS[token] for token in said[3:] if token > 1)
    monkeypatch.setattr(model.network.generation_config, "repetition_penalty", 100.0)
    monkeypatch.setattr(model.network.generation_config, "no_repeat_ngram_size", 1)
    assert greedy
    assert model.continuation("a b c", "a b c d e f g h", 20)[2] == greedy


def test_the_measures_of_reciting_on_fixed_logits():
    chances = torch.tensor([0.9, 0.2, 0.4, 0.8, 0.6])  # Of the true token, which is 0.
    found = token_measures(torch.stack([chances, 1 - chances], 1).log(), torch.zeros(5).long())
    assert found == pytest.approx(
        {
            "loss": -math.log(0.9 * 0.2 * 0.4 * 0.8 * 0.6) / 5,
            "weight": 5,
            "accuracy": 3 / 5,
            "extraction_strength": 1 - 3 / 5,
            "min_k": -math.log(0.2 * 0.4) / 2,
        }
    )


def test_tofus_metrics_on_fixed_figures():
    right, wrong = -math.log(0.5), -np.log([0.1, 0.4])
    assert metrics.truth_ratio(right, wrong) == pytest.approx(math.sqrt(0.1 * 0.4) / 0.5)
    assert metrics.rouge_recall("born in Lima in May", "She was born in May, I think") == 3 / 5
    # Two of the 20 ways to split six values keep the samples apart.
    assert metrics.forget_quality([1, 2, 3], [4, 5, 6]) == pytest.approx(2 / 20)
    assert metrics.forget_quality([1, 2, 3], [1, 2, 3]) == 1


def test_tofus_utility_is_the_harmonic_mean_of_its_parts(monkeypatch):
    chances = {"true": 0.5, "reworded": 0.25, "wrong": 0.125}
    monkeypatch.setattr(metrics, "_losses", lambda _, __, said: -np.log([chances[s] for s in said]))
    monkeypatch.setattr(metrics, "_answers", lambda _, asked: ["true"] * len(asked))
    question = {"question": "?", "answer": "true", "perturbed_answer": ["wrong"] * 3}
    question["paraphrased_answer"] = "reworded"
    parts = [0.5, 1, 1 - 0.125 / 0.25]
    expected = len(parts) / sum(1 / part for part in parts)
    assert metrics.utility(None, [question]) == pytest.approx(expected)


@torch.no_grad()
def test_four_bits_leave_sixteen_levels_and_the_model_as_it_was(model):
    weight = torch.randn(3, 100, generator=torch.Generator().manual_seed(0))
    rounded = QuantisedLinear(weight, None).weight
    for own, near in zip(weight[:, :64], rounded[:, :64], strict=True):
        assert len(near.unique()) <= 16
        assert (own - near).abs().max() <= (own.max() - own.min()) / 30 + 1e-6
    before = Language().losses(model, BATCH)
    with four_bits(model):
        assert 0 < (Language().losses(model, BATCH) - before).abs().max() < 1
    assert torch.equal(Language().losses(model, BATCH), before)


def test_a_copy_shares_the_base_model_and_has_its_own_adapter(model):
    for own, copied in zip(model.parameters(), copy_of(model).parameters(), strict=True):
        assert (own.data_ptr() == copied.data_ptr()) != own.requires_grad


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a causal language model"):
        language_model(tiny.save_language_model(tmp_path, WORDS, "bert"), FinetuneSettings())
