"""Tokens a second in a site's training, beside a plain loop with transformers and peft.

Usage: python -m benchmarks.language TABLE.csv [MODEL]. The table needs a column `text`.
"""

import sys
import time
from collections.abc import Callable
from statistics import median

import pandas as pd
import peft
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from clients.data.samples import PROMPT, TEXT
from clients.local.batches import Batch
from clients.local.language_model import language_model
from clients.local.problems.language import Language
from fugas_app.settings.loading import build_settings

TEXTS, BATCH, TURNS = 32, 8, 3
Side = tuple[nn.Module, Callable[[list[str]], Tensor]]


def sides(name: str) -> dict[str, Side]:
    """Build the same LoRA model both ways, each with its loss on a batch of texts."""
    ours = language_model(name, build_settings("language", {"data.path": "."}).finetune)
    plain = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(name), ours.network.peft_config["default"]
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def our_loss(texts: list[str]) -> Tensor:
        inputs = {PROMPT: [""] * len(texts), TEXT: texts}
        return Language().loss(ours, Batch(inputs, torch.zeros(len(texts))))

    def plain_loss(texts: list[str]) -> Tensor:
        return plain(**collate([tokenizer(text) for text in texts])).loss

    return {"FUGAS": (ours, our_loss), "transformers and peft": (plain, plain_loss)}


def epoch_seconds(side: Side, texts: list[str]) -> float:
    """Train for one epoch, and return its CPU time."""
    model, loss_of = side
    optimizer = torch.optim.AdamW(p for p in model.train().parameters() if p.requires_grad)
    started = time.process_time()
    for low in range(0, len(texts), BATCH):
        optimizer.zero_grad()
        loss_of(texts[low : low + BATCH]).backward()
        optimizer.step()
    return time.process_time() - started


def main(table: str, name: str = "distilbert/distilgpt2") -> None:
    """Let the two sides take turns on one core, and print each one's median and range."""
    torch.set_num_threads(1)
    texts = pd.read_csv(table)["text"].sample(TEXTS, random_state=0).tolist()
    tokens = sum(map(len, AutoTokenizer.from_pretrained(name)(texts)["input_ids"]))
    both = sides(name)
    turns = [{n: tokens / epoch_seconds(s, texts) for n, s in both.items()} for _ in range(TURNS)]
    for side in both:
        rates = [turn[side] for turn in turns]
        print(f"| {side} | {median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f}) |")


if __name__ == "__main__":
    main(*sys.argv[1:])
