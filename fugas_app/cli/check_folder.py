"""Let `fugas check` read the folders that an export writes for `transformers`, timm and peft."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from clients.local.image_classifier import ImageClassifier
from clients.local.image_models import load_image_network
from clients.protocol.run_setup import FinetuneSettings, Setup
from fugas_app.store.export_list import card_in

_ADAPTER = "adapter_model.safetensors"


def card_of_folder(listing: Path) -> dict[str, Any]:
    """Describe the folder's model as it is there: the head's gain, and LoRA, may be merged in."""
    card, folder = card_in(listing), listing.parent.absolute()
    changes: dict[str, Any] = {"head_gain": 1}
    if not (folder / _ADAPTER).exists():
        changes["mode"] = "full"
        card["model"] = f"{card['model'].partition(':')[0]}:{folder}"
    finetune = FinetuneSettings(**card.get("finetune", {})).model_copy(update=changes)
    return card | {"finetune": finetune.model_dump()}


def load_folder(model: nn.Module, folder: Path, setup: Setup) -> None:
    """Give a model that was built by `card_of_folder` all of the folder's weights."""
    network: Any = model.network
    if (folder / _ADAPTER).exists():
        import peft

        weights = load_file(folder / _ADAPTER)
        # peft would pass over a layer that the file lacks, and leave it as it was drawn.
        expected = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        if weights.keys() != expected.keys():
            raise KeyError("the adapter has other layers")
        peft.set_peft_model_state_dict(network, weights)
    elif isinstance(model, ImageClassifier):  # It was built with a new head.
        assert setup.agreed is not None
        size = setup.finetune.image_size
        stored = load_image_network(setup.model, len(setup.agreed.classes), size)
        network.load_state_dict(stored.network.state_dict())
