"""The models of the regimes that no built-in name covers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

Norm = Callable[[int], nn.Module]


class Block(nn.Module):
    """A basic residual block (He et al., 2016) that halves the image's side."""

    def __init__(self, before: int, after: int, norm: Norm) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(nn.Conv2d(before, after, 3, 2, 1, bias=False), norm(after), nn.ReLU()),
            *(nn.Conv2d(after, after, 3, 1, 1, bias=False), norm(after)),
        )
        self.shortcut = nn.Sequential(nn.Conv2d(before, after, 1, 2, bias=False), norm(after))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Add the block's change to its shortcut."""
        return torch.relu(self.main(images) + self.shortcut(images))


class SmallResNet(nn.Sequential):
    """A stem and two residual blocks, with BatchNorm."""

    norm: Norm = nn.BatchNorm2d

    def __init__(self, input_shape: tuple[int, ...], num_classes: int) -> None:
        norm = type(self).norm
        super().__init__(
            *(nn.Conv2d(input_shape[0], 16, 3, 2, 1, bias=False), norm(16), nn.ReLU()),
            *(Block(16, 32, norm), Block(32, 64, norm)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes)),
        )


class GroupNormResNet(SmallResNet):
    """The same, with GroupNorm."""

    norm = partial(nn.GroupNorm, 4)


def write_gpt2(folder: Path, texts: list[str]) -> None:
    """Save an untrained GPT-2 of two blocks, with a tokenizer that is fitted to `texts`."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    pairs, end = ByteLevelBPETokenizer(), "<|endoftext|>"
    pairs.train_from_iterator(texts, 768, special_tokens=[end], show_progress=False)
    tokenizer = Tokenizer.from_str(pairs.to_str())
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end).save_pretrained(folder)
    sizes = {"vocab_size": 768, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}
    config = GPT2Config.from_dict(sizes | {"bos_token_id": 0, "eos_token_id": 0})
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder)
