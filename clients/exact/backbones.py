"""A frozen pretrained model that turns one text or picture into one vector.

A vector's last bits must not depend on the other samples, some of which are later forgotten. So on
a CPU each sample goes through the model alone, on one thread. On a GPU every batch has the same
size, and a sample's own content decides its place in the batch.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clients.common.errors import InputError, quoted
from clients.data.samples import Array
from clients.local.batches import choose_device
from clients.local.gpu import repeatable
from clients.local.image_models import load_image_network
from clients.local.pretrained import load_pretrained
from clients.local.state_dict import digest_of, tensors_of
from clients.local.tokens import most_tokens
from clients.protocol.data_settings import FinetuneSettings

BATCH_SIZES = {"cpu": 1, "cuda": 32}


def _batches(inputs: Sequence[Tensor], size: int) -> Iterator[tuple[int | None, ...]]:
    """Deal the inputs' indices into batches of one shape. None leaves a place empty."""
    queues: dict[torch.Size, list[list[int]]] = defaultdict(lambda: [[] for _ in range(size)])
    for index, tensor in enumerate(inputs):
        queues[tensor.shape][zlib.crc32(tensor.numpy().data) % size].append(index)
    for of_one_shape in queues.values():
        yield from zip_longest(*of_one_shape)


@dataclass(frozen=True)
class Backbone:
    """A frozen model, with the facts that someone needs to compute the same vectors."""

    network: nn.Module
    prepare: Callable[[Any], Tensor]
    forward: Callable[[Tensor], Tensor]
    facts: dict[str, Any]
    device: torch.device

    def vectors(self, samples: Sequence[Any]) -> list[Array]:
        """Compute the vectors of texts, or of height × width × channels pictures from 0 to 1."""
        inputs, found = list(map(self.prepare, samples)), dict[int | None, Array]()
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.no_grad(), repeatable(self.device, tf32=False):
                for batch in _batches(inputs, BATCH_SIZES[self.device.type]):
                    filler = next(index for index in batch if index is not None)
                    stacked = torch.stack([inputs[filler if i is None else i] for i in batch])
                    outputs = self.forward(stacked.to(self.device)).flatten(1).cpu().numpy()
                    found.update(zip(batch, outputs, strict=True))
        finally:
            torch.set_num_threads(threads)
        return [found[index] for index in range(len(inputs))]

    @property
    def digest(self) -> str:
        """Identifies all that a vector depends on, besides its sample."""
        card = torch.cuda.get_device_name() if self.device.type == "cuda" else "cpu"
        return hashlib.sha256(repr((self.facts, card, torch.__version__)).encode()).hexdigest()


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
    facts: dict[str, Any] = {"weights-sha256": _weights_digest(model, network, tuple(new))}
    vocabulary = repr(sorted(tokenizer.get_vocab().items())).encode(errors="replace")
    facts["vocabulary-sha256"] = hashlib.sha256(vocabulary).hexdigest()
    reader = network.get_encoder() if network.config.is_encoder_decoder else network
    reader.to(device).eval()

    def prepare(text: str) -> Tensor:
        return torch.tensor(tokenizer(text, truncation=True, max_length=most)["input_ids"] or [0])

    def forward(ids: Tensor) -> Tensor:
        return reader(input_ids=ids).last_hidden_state.mean(dim=1)

    facts |= {"pooling": "mean", "max-tokens": most}
    return Backbone(reader, prepare, forward, facts, device)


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

    def prepare(picture: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(picture.transpose(2, 0, 1), np.float32))

    def forward(pictures: Tensor) -> Tensor:
        outputs = network(pictures)
        if pooling == "first-token":
            return outputs.last_hidden_state[:, 0]
        return outputs if pooling == "output" else outputs.pooler_output

    steps = {
        k: list(v) if isinstance(v, tuple) else v for k, v in asdict(network.preprocessing).items()
    }
    return Backbone(network, prepare, forward, facts | {"pooling": pooling} | steps, device)


@lru_cache(maxsize=1)
def load_backbone(model: str, is_text: bool, finetune: FinetuneSettings, device: str) -> Backbone:
    """Load a pretrained model for texts or for pictures, once per process."""
    return (_for_text if is_text else _for_pictures)(model, finetune, choose_device(device))
