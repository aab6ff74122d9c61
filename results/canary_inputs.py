"""Write the files that the text and ResNet runs of canaries.py start from."""

from pathlib import Path

import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

INTENTS = 5


def first_intents(banking77: Path, folder: Path) -> Path:
    """Copy the rows of Banking77's first intents into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    kept = pd.read_csv(banking77 / "train.csv")["category"].unique()[:INTENTS]
    for name in ("train.csv", "test.csv"):
        rows = pd.read_csv(banking77 / name)
        rows[rows["category"].isin(kept)].to_csv(folder / name, index=False)
    return folder


def resnet_weights(file: Path) -> Path:
    """Write timm's ImageNet ResNet-18, with a new head for ten classes, to `file`."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    torch.manual_seed(0)
    head = torch.nn.Linear(512, 10).state_dict(prefix="fc.")
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights | head, file)
    return file
