"""A frozen pretrained model that turns one text or picture into one vector.

Each sample goes through the model alone, on one thread. In a batch, the last bits of its vector
would depend on the other samples, and so on samples that are later forgotten.
"""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.common.errors import InputError, quoted
from clients.data.samples import Array
from clients.local.batches import choose_device
from clients.local.image_models import load_image_network
from clients.local.model_setup import make_gpu_repeatable
from clients.local.pretrained import load_pretrained
from clients.local.state_dict import digest_of, tensors_of
from clients.local.tokens import most_tokens
from clients.protocol.data_settings import FinetuneSettings


@dataclass(frozen=True)
class Backbone:
    """A frozen model, with the facts that someone needs to compute the same vectors."""

    forward: Callable[[Any], Tensor]
    facts: dict[str, Any]
    device: str

    def vector(self, sample: Any) -> Array:
        """Compute the vector of a text, or of a height × width × channels picture from 0 to 1."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.no_grad():
                return self.forward(sample).flatten().cpu().numpy()
        finally:
            torch.set_num_threads(threads)

    @property
    def digest(self) -> str:
        """Identifies all that a vector depends on, besides its sample."""
        return hashlib.sha256(
            repr((self.facts, self.device, torch.__version__)).encode()
        ).hexdigest()


def _weights_digest(model: str, network: nn.Module, new: tuple[str, ...]) -> str:
    """A pooler that the checkpoint lacks is random, and is not used. Any other gap is a fault."""
    if used := [name for name in new if "pooler" not in name]:
        raise InputError(
            f"the checkpoint of {quoted(model)} lacks {quoted(min(used))}, so its features would "
            "be random. Save it again, with save_pretrained."
        )
    return digest_of({k: v for k, v in tensors_of(network).items() if not (new and "pooler" in k)})


def _for_text(model: str, finetune: FinetuneSettings, device: torch.device) -> Backbone:
    if not model.startswith("hf:"):
        raise InputError("an exact head on text needs a pretrained model. Set model to hf:NAME.")
    network, tokenizer, new = load_pretrained(model.removeprefix("hf:"), "AutoModel")
    most = most_tokens(network, tokenizer, finetune.max_tokens)
    facts = {"weights-sha256": _weights_digest(model, network, tuple(new))}
    vocabulary = repr(sorted(tokenizer.get_vocab().items())).encode(errors="replace")
    facts["vocabulary-sha256"] = hashlib.sha256(vocabulary).hexdigest()
    reader = network.get_encoder() if network.config.is_encoder_decoder else network
    reader.to(device).eval()

    def forward(text: str) -> Tensor:
        ids = tokenizer(text, truncation=True, max_length=most)["input_ids"] or [0]
        return reader(input_ids=torch.tensor([ids], device=device)).last_hidden_state.mean(dim=1)

    return Backbone(forward, facts | {"pooling": "mean", "max-tokens": most}, device.type)


def _for_pictures(model: str, finetune: FinetuneSettings, device: torch.device) -> Backbone:
    network = load_image_network(model, 0, finetune.image_size)
    with torch.no_grad():
        outputs = network(torch.zeros(1, 3, 8, 8))
    pooling = "output"
    if not isinstance(outputs, Tensor):
        has_pooler = outputs.get("pooler_output") is not None and not network.new_weights
        pooling = "pooler_output" if has_pooler else "first-token"
    facts = {"weights-sha256": _weights_digest(model, network, network.new_weights)}
    network.to(device)

    def forward(picture: Array) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(picture.transpose(2, 0, 1), np.float32))
        outputs = network(tensor[None].to(device))
        if pooling == "first-token":
            return outputs.last_hidden_state[:, 0]
        return outputs if pooling == "output" else outputs.pooler_output

    steps = {
        k: list(v) if isinstance(v, tuple) else v for k, v in asdict(network.preprocessing).items()
    }
    return Backbone(forward, facts | {"pooling": pooling} | steps, device.type)


@lru_cache(maxsize=1)
def load_backbone(model: str, is_text: bool, finetune: FinetuneSettings, device: str) -> Backbone:
    """Load a pretrained model for texts or for pictures, once per process."""
    if (chosen := choose_device(device)).type == "cuda":
        make_gpu_repeatable()
    return (_for_text if is_text else _for_pictures)(model, finetune, chosen)
