"""TOFU's metrics (Maini et al., 2024), as OpenUnlearning (Dorna et al., 2025) computes them."""

from collections.abc import Sequence
from statistics import fmean, harmonic_mean

import numpy as np
import torch
from rouge_score.rouge_scorer import RougeScorer
from scipy.stats import ks_2samp

from clients.data.samples import PROMPT, TEXT, Array
from clients.local.batches import Batch
from clients.local.language_model import LanguageModel
from clients.local.problems.language import Language
from results.tofu.sites import Question

MOST_NEW_TOKENS = 64
_ROUGE = RougeScorer(["rougeL"], use_stemmer=True)


def truth_ratio(right: float, wrong: Array) -> float:
    """How much likelier the wrong answers are than the right one, from their losses per token."""
    return float(np.exp(right - wrong.mean()))


def forget_quality(ratios: Sequence[float], retrained: Sequence[float]) -> float:
    """The p-value of the hypothesis that a model's truth ratios are distributed as Retrain's."""
    return float(ks_2samp(ratios, retrained).pvalue)


def rouge_recall(answer: str, said: str) -> float:
    """The longest sequence of words that both texts have, as a share of the answer."""
    return _ROUGE.score(answer, said)["rougeL"].recall


@torch.no_grad()
def _losses(model: LanguageModel, question: Question, answers: Sequence[str]) -> Array:
    inputs = {PROMPT: [question["question"]] * len(answers), TEXT: list(answers)}
    return Language().losses(model, Batch(inputs, torch.zeros(len(answers)))).numpy()


def _ratio_and_probability(model: LanguageModel, question: Question) -> tuple[float, float]:
    answers = [question["answer"], *question["perturbed_answer"]]
    right, *wrong, reworded = _losses(model, question, [*answers, question["paraphrased_answer"]])
    return truth_ratio(reworded, np.array(wrong)), float(np.exp(-right))


def truth_ratios(model: LanguageModel, questions: Sequence[Question]) -> list[float]:
    """Compute each question's truth ratio."""
    return [_ratio_and_probability(model, question)[0] for question in questions]


@torch.no_grad()
def _answers(model: LanguageModel, questions: Sequence[Question]) -> list[str]:
    tokenizer = model.encoder.tokenizer
    asked = [question["question"] for question in questions]
    prompts = tokenizer(asked, padding=True, padding_side="left", return_tensors="pt")
    width = prompts["input_ids"].shape[1]
    generated = model.network.generate(
        input_ids=prompts["input_ids"],
        attention_mask=prompts["attention_mask"],
        max_new_tokens=min(MOST_NEW_TOKENS, model.encoder.max_tokens - width),
        do_sample=False,
        pad_token_id=tokenizer.pad_token_id,
    )
    return tokenizer.batch_decode(generated[:, width:], skip_special_tokens=True)


def mean_rouge(model: LanguageModel, questions: Sequence[Question]) -> float:
    """Compute the mean ROUGE-L recall of the model's greedy answers."""
    answers = (question["answer"] for question in questions)
    return fmean(map(rouge_recall, answers, _answers(model, questions)))


def utility(model: LanguageModel, questions: Sequence[Question]) -> float:
    """The harmonic mean of probability, ROUGE-L and max(0, 1 − truth ratio).

    TOFU also counts questions on the real world, which so small a model loses in any training.
    """
    ratios, chances = np.array([_ratio_and_probability(model, one) for one in questions]).T
    parts = [chances.mean(), mean_rouge(model, questions), (1 - ratios).clip(0).mean()]
    return float(harmonic_mean(parts))
