"""A pretrained causal language model, which gives logits only for the tokens that count."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from clients.common.errors import InputError, quoted, quoted_list
from clients.data.samples import PROMPT, TEXT
from clients.local.pretrained import load_pretrained, lora_targets, save_pretrained, with_lora
from clients.local.text_encoder import Encoded, SeparateEncoder, TextEncoder
from clients.local.tokens import most_tokens
from clients.protocol.data_settings import FinetuneSettings
from clients.protocol.reader_rules import NEWEST_RULES, ReaderRules

_GROUP_TOKENS = {"cpu": 256, "cuda": 4096}
"""Texts of like length go through the model together, up to so many tokens with their padding."""
_GROUP_LOGITS_BYTES = 256 << 20
"""With a large vocabulary they get fewer, since a loss holds several copies of their logits."""


class Predictions(NamedTuple):
    """The logits for some of a batch's texts, joined along their tokens."""

    rows: list[int]
    """The texts' places in the batch."""
    lengths: list[int]
    logits: Tensor
    """Tokens × vocabulary: what the model predicts just before each token that counts."""
    tokens: Tensor


def _groups(samples: Sequence[Encoded], most_tokens: int) -> Iterator[list[int]]:
    group: list[int] = []
    for row in sorted(range(len(samples)), key=lambda row: len(samples[row].ids)):
        if group and (len(group) + 1) * len(samples[row].ids) > most_tokens:
            yield group
            group = []
        group.append(row)
    yield group


class LanguageModel(nn.Module):
    """A tokenizer and a causal transformer as one module."""

    def __init__(self, network: Any, encoder: TextEncoder) -> None:
        super().__init__()
        self.network = network
        self.encoder = encoder

    def shared_with_copies(self) -> list[Any]:
        """List what a copy of this model need not have for itself, since nothing changes it."""
        return [self.encoder, *(p for p in self.parameters() if not p.requires_grad)]

    def forward(self, samples: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
        """Return the logits before each token that counts, and those tokens."""
        device = self.network.device
        # Padding follows each text, where a causal model cannot see it, so no mask is needed.
        ids = pad_sequence([torch.tensor(sample.ids) for sample in samples], batch_first=True)
        marks = [torch.tensor([*sample.counted[1:], False]) for sample in samples]
        counted = pad_sequence(marks, batch_first=True)
        ids, counted = ids.to(device), counted.to(device)
        width = max(ids.shape[1] - 1, 1)  # Nothing is predicted from the last token.

        def only_counted(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0][counted[:, :width]].unsqueeze(0)

        # The output layer is as wide as the vocabulary, and often half of all the work.
        with self.network.get_output_embeddings().register_forward_pre_hook(only_counted):
            logits = self.network(input_ids=ids[:, :width], use_cache=False).logits
        return logits.squeeze(0).float(), ids.roll(-1, dims=1)[counted]

    def _predict(self, samples: Sequence[Encoded]) -> Iterator[Predictions]:
        fitting = _GROUP_LOGITS_BYTES // (4 * len(self.network.get_input_embeddings().weight))
        for rows in _groups(samples, min(_GROUP_TOKENS[self.network.device.type], fitting)):
            group = [samples[row] for row in rows]
            yield Predictions(rows, [sum(sample.counted) for sample in group], *self(group))

    def predict(self, inputs: Mapping[str, Sequence[str]]) -> Iterator[Predictions]:
        """Yield a batch's logits a few texts at a time, so that they need not all fit in memory."""
        return self._predict(list(map(self.encoder.encode, inputs[PROMPT], inputs[TEXT])))

    def answer_logits(self, prompts: Sequence[str], answers: Sequence[str]) -> Tensor:
        """Prompts × answers: the logit of the first token in which the answers differ."""
        shared, choices = self.encoder.branching(prompts[0], answers)
        found: dict[int, Tensor] = {}
        for group in self._predict([self.encoder.asking(p, answers[0], shared) for p in prompts]):
            found |= dict(zip(group.rows, group.logits[:, choices], strict=True))
        return torch.stack([found[row] for row in range(len(prompts))])

    @torch.no_grad()
    def continuation(self, prompt: str, text: str, most_tokens: int) -> tuple[str, str, str]:
        """Return a sample's start, how it goes on, and how the model's first guesses go on.

        The start is all before its first answer. A text without a prompt is cut in half.
        """
        ids, counted, _ = self.encoder.encode(prompt, text)
        cut = [*counted, True].index(True) if prompt else max(len(ids) // 2, 1)
        end = [*counted, False].index(False, cut)
        truth, tokenizer = ids[cut:end][:most_tokens], self.encoder.tokenizer
        # Not `generate`, which takes a penalty or a beam from the model's generation_config.json.
        said = ids[:cut]
        for _ in range(max(len(truth), 1)):
            logits, _ = self([Encoded([*said, 0], [False] * len(said) + [True])])
            if (guess := int(logits.argmax())) in self.encoder.ends:
                break
            said.append(guess)
        parts = ids[:cut], truth, said[cut:]
        shown, true, guessed = (tokenizer.decode(p, skip_special_tokens=True) for p in parts)
        return shown.strip(), true.strip(), guessed.strip()

    def save_folders(self, folder: Path, classes: Sequence[str] = ()) -> list[Path]:
        """Write the model for `transformers` to load, and with LoRA the adapter for peft."""
        return save_pretrained(self.network, self.encoder.tokenizer, folder)


def is_linear(layer: nn.Module) -> bool:
    """Tell whether a layer is `nn.Linear`, or GPT-2's `Conv1D`, which is its transpose."""
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"


def _trained_blocks(network: Any, count: int | None) -> tuple[str, ...]:
    """Return what the names in the last `count` blocks, or in all, begin with."""
    lists = {n: m for n, m in network.named_modules() if isinstance(m, nn.ModuleList)}
    if not lists:
        raise InputError("it has no list of transformer blocks. Set finetune.mode=full.")
    name = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
    numbers = range(len(lists[name]))[-count if count else 0 :]
    return tuple(f"{name}.{number}." for number in numbers)


def _lora_layers(network: Any, finetune: FinetuneSettings) -> list[str]:
    blocks, wanted = _trained_blocks(network, finetune.last_blocks), lora_targets(finetune)

    def is_wanted(name: str) -> bool:
        if isinstance(wanted, str):
            return wanted == "all-linear" or bool(re.fullmatch(wanted, name))
        return not wanted or name.endswith(tuple(f".{ending}" for ending in wanted))

    layers = [n for n, m in network.named_modules() if is_linear(m) and n.startswith(blocks)]
    try:
        targets = list(filter(is_wanted, layers))
    except re.error as error:
        raise InputError(f"finetune.targets is not a pattern: {error}.") from None
    if not targets:
        endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise InputError(f"finetune.targets names none of its linear layers, which are {endings}.")
    return targets


@torch.no_grad()
def _require_causal(network: Any) -> None:
    """`transformers` also loads BERT as a language model, though it reads the tokens to predict."""
    ids = torch.tensor([[1, 2, 3], [1, 2, 4]])
    one, other = network(input_ids=ids, use_cache=False).logits[:, :2]
    if (one - other).abs().max() > 1e-5 * one.abs().max():
        raise InputError("it sees later tokens, so it is not a causal language model as GPT-2 is.")


def language_model(
    name: str, finetune: FinetuneSettings, rules: ReaderRules = NEWEST_RULES, digest: str = ""
) -> LanguageModel:
    """Load a causal language model, and freeze or add layers as `finetune` says."""
    network, tokenizer, new_layers = load_pretrained(name, "AutoModelForCausalLM", digest=digest)
    if new_layers:
        raise InputError(
            f"the Hugging Face model {quoted(name)} is not a causal language model: it has no "
            f"weights for {quoted_list(new_layers, 3)}."
        )
    most = most_tokens(network, tokenizer, finetune.max_tokens)
    kind = TextEncoder if rules.keeps_text_as_written else SeparateEncoder
    encoder = kind(tokenizer, most, len(network.get_input_embeddings().weight))
    try:
        _require_causal(network)
        if finetune.mode != "full":
            network = with_lora(network, finetune, _lora_layers(network, finetune), "CAUSAL_LM")
        elif finetune.last_blocks:
            blocks = _trained_blocks(network, finetune.last_blocks)
            for key, parameter in network.named_parameters():
                parameter.requires_grad_(key.startswith(blocks))
    except InputError as error:
        raise InputError(f"cannot use the Hugging Face model {quoted(name)}: {error}") from None
    return LanguageModel(network, encoder)
