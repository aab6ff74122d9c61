"""A pretrained transformer as a classifier of texts."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from clients.common.errors import InputError, quoted
from clients.local.pretrained import load_pretrained, lora_targets, save_pretrained, with_lora
from clients.local.tokens import TextBatcher, batcher_for, plain_batcher_for
from clients.protocol.data_settings import FinetuneSettings
from clients.protocol.reader_rules import NEWEST_RULES, ReaderRules

_GROUP = 8
"""On a CPU, so many texts of like length are padded together. That halves the work."""


def _output_layers(network: Any) -> dict[str, nn.Linear]:
    """Find the linear layers with one output per class, in the model's order."""
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear)
        and layer.out_features == network.config.num_labels
        and "lora" not in name
    }


def _last_layer(network: Any) -> list[nn.Linear]:
    """Find the layer that gives the logits, whatever its name. peft also keeps a frozen copy."""
    return [layer for layer in _output_layers(network).values() if layer.weight.requires_grad][-1:]


@torch.no_grad()
def _scale(layers: Iterable[nn.Module], factor: float) -> None:
    for layer in layers:
        for parameter in layer.parameters():
            parameter.mul_(factor)


class TextClassifier(nn.Module):
    """A tokenizer and a transformer as one module, which maps a list of texts to logits."""

    def __init__(self, network: Any, batcher: TextBatcher, gain: float, rules: ReaderRules) -> None:
        super().__init__()
        self.network = network
        self.batcher = batcher
        self._rules = rules
        # Small weights times a gain give the same logits, and learn that much faster under AdamW.
        self.gain = gain
        scaled = _last_layer(network)
        if not scaled and gain != 1:
            raise InputError("its last layer is not linear. Set finetune.head-gain=1.")
        if not rules.scales_last_layer_only:  # The frozen weights' digest depends on it.
            named = _output_layers(network).items()
            scaled = [layer for name, layer in named if "classifier" in name or "score" in name]
        _scale(scaled, 1 / gain)

    def _embedding(self) -> nn.Module:
        """Find the layer that embeds the text. T5 and BART name one that they never call."""
        reads_with_encoder = (
            self.network.config.is_encoder_decoder and self._rules.traces_any_text_model
        )
        reader = self.network.get_encoder() if reads_with_encoder else self.network
        return reader.get_input_embeddings()

    def _logits(self, tokens: Any, shift: Tensor | None) -> Tensor:
        if shift is None:
            return self.network(**tokens).logits

        def shifted(_: nn.Module, __: Any, vectors: Tensor) -> Tensor:
            columns = torch.arange(vectors.shape[2], device=shift.device) % shift.shape[1]
            size = vectors.detach().square().mean(dim=2, keepdim=True).sqrt()
            # XLNet puts the positions first, and the texts second.
            texts_second = (
                self.network.config.model_type == "xlnet" and self._rules.traces_any_text_model
            )
            return vectors + size * shift[:, columns].unsqueeze(0 if texts_second else 1)

        with self._embedding().register_forward_hook(shifted):
            return self.network(**tokens).logits

    def forward(self, text: Sequence[str], shift: Tensor | None = None) -> Tensor:
        """`shift` is the tracer's noise: one vector per text, added to each token's embedding."""
        device = self.network.device
        order, parts = [], []
        for rows, tokens in self.batcher.batches(
            text, _GROUP if device.type == "cpu" else len(text)
        ):
            order += rows
            parts.append(self._logits(tokens.to(device), None if shift is None else shift[rows]))
        return self.gain * torch.cat(parts)[torch.tensor(order).argsort().tolist()]

    def unknown_share(self, texts: Sequence[str]) -> float:
        """Return the share of these texts' tokens that the tokenizer does not know."""
        tokenizer = self.batcher.tokenizer
        starts = [text[: 64 * self.batcher.max_tokens] for text in texts]
        rows = tokenizer(starts, add_special_tokens=False)["input_ids"]
        return sum(ids.count(tokenizer.unk_token_id) for ids in rows) / max(sum(map(len, rows)), 1)

    def save_folders(self, folder: Path, classes: Sequence[str]) -> list[Path]:
        """Write the model for `transformers` to load, and with LoRA the adapter for peft."""
        network, tokenizer = self.network, self.batcher.tokenizer
        _scale(_last_layer(network), self.gain)
        self.gain = 1
        network.config.id2label = dict(enumerate(classes))
        network.config.label2id = {name: number for number, name in enumerate(classes)}
        if network.config.problem_type:  # A pipeline would go on applying a sigmoid, or nothing.
            network.config.problem_type = "single_label_classification"
        tokenizer.model_max_length = self.batcher.max_tokens
        tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side
        return save_pretrained(network, tokenizer, folder)


def _head_names(network: Any, new_layers: set[str]) -> list[str]:
    """Name what every mode trains: all that lies outside the body, and the body's new layers."""
    heads = [
        name
        for name, part in network.named_children()
        if part is not network.base_model and list(part.parameters())
    ]
    return heads + sorted(name for name in new_layers if name.partition(".")[0] not in heads)


def text_classifier(
    name: str,
    classes: int,
    finetune: FinetuneSettings,
    rules: ReaderRules = NEWEST_RULES,
    digest: str = "",
) -> TextClassifier:
    """Load a pretrained model, and freeze or add layers as `finetune.mode` says."""
    network, tokenizer, new_layers = load_pretrained(
        name, "AutoModelForSequenceClassification", classes, rules.refuses_partial_models, digest
    )
    heads = _head_names(network, new_layers)
    make_batcher = batcher_for if rules.pads_harmlessly else plain_batcher_for
    try:
        batcher = make_batcher(network, tokenizer, finetune.max_tokens)
        if finetune.mode == "head":
            for key, parameter in network.named_parameters():
                parameter.requires_grad_(key.startswith(tuple(heads)))
        elif finetune.mode != "full":
            network = with_lora(network, finetune, lora_targets(finetune), "SEQ_CLS", heads)
        return TextClassifier(network, batcher, finetune.head_gain, rules)
    except InputError as error:
        raise InputError(f"cannot use the Hugging Face model {quoted(name)}: {error}") from None
