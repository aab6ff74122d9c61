"""Pretrain a GPT-2 that is small enough for two cores. Usage: base_model.py TOFU FOLDER

It learns TOFU's language from the 160 authors that no site holds, and the answers on real authors
and world facts, which a large model would know already.
"""

import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from results.tofu.sites import QUESTIONS_EACH, read_questions

END = "<|endoftext|>"
VOCABULARY, WIDTH, BLOCKS, POSITIONS = 2048, 128, 2, 128
EPOCHS, BATCH, RATE = 5, 16, 0.003


def pretraining_texts(tofu: Path) -> list[str]:
    """Join each question that the model may know to its answer."""
    rows = read_questions(tofu, "full")[20 * QUESTIONS_EACH : 180 * QUESTIONS_EACH]
    for name in ("real_authors_perturbed", "world_facts_perturbed"):
        rows += 3 * read_questions(tofu, name)
    return [f"{row['question']} {row['answer']}{END}" for row in rows]


def pretrain(tofu: Path, folder: Path) -> None:
    """Train a tokenizer and a model, and save both as `transformers` does."""
    torch.manual_seed(0)
    texts, pairs = pretraining_texts(tofu), ByteLevelBPETokenizer()
    pairs.train_from_iterator(texts, VOCABULARY, special_tokens=[END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(pairs.to_str()), eos_token=END, pad_token=END
    )
    sizes = {"n_embd": WIDTH, "n_layer": BLOCKS, "n_head": 4, "n_positions": POSITIONS}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = {"vocab_size": VOCABULARY, "activation_function": "gelu"} | sizes | no_dropout | ends
    model = GPT2LMHeadModel(GPT2Config.from_dict(config))
    texts.sort(key=len)
    batches = [
        tokenizer(
            texts[low : low + BATCH],
            padding=True,
            truncation=True,
            max_length=POSITIONS,
            return_tensors="pt",
        )
        for low in range(0, len(texts), BATCH)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for place in torch.randperm(len(batches)):
            ids, mask = batches[place]["input_ids"], batches[place]["attention_mask"]
            loss = model(ids, labels=ids.masked_fill(mask == 0, -100)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


if __name__ == "__main__":
    pretrain(Path(sys.argv[1]), Path(sys.argv[2]))
