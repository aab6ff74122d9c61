"""Write each task's files, and return the settings that name them."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from clients.data.readers.public import read_public
from fugas_app.settings.loading import Flat
from results.tofu.base_model import pretrain

SITES, MESSAGES, LONGEST_MESSAGE, PATIENTS = 4, 32, 50, 8
POOL, HELD_OUT, RANDOM_LABELS = 12_000, 2000, 0.25


def _images(name: str, source: Path | None, folder: Path, random_labels: float) -> Flat:
    """The seed later draws the clients' images from this pool."""
    whole = np.load(source) if source else read_public(name)
    sizes = {"train": POOL, "test": HELD_OUT}
    arrays: dict[str, Any] = {
        f"{kind}_{part}": np.array(whole[f"{kind}_{part}"][:size])
        for part, size in sizes.items()
        for kind in "xy"
    }
    rng = np.random.default_rng(0)
    chosen = rng.random(len(arrays["y_train"])) < random_labels
    arrays["y_train"][chosen] = rng.integers(10, size=chosen.sum())
    np.savez(file := folder / "images.npz", **arrays)
    return {"data.path": str(file)}


def _messages(given: Namespace, folder: Path, seed: int) -> Flat:
    """Draw each site's messages to train on, and as many that nobody trains on."""
    if not ((base := given.work / "base") / "model.safetensors").exists():
        pretrain(given.tofu, base)
    for part in ("train", "test"):
        rows = pd.read_csv(given.banking77 / f"{part}.csv")[["text"]]
        short = rows[rows["text"].str.len() < LONGEST_MESSAGE]
        drawn = short.sample(SITES * MESSAGES, random_state=seed)
        for site in range(SITES):
            (folder / f"site-{site}").mkdir(exist_ok=True)
            drawn[site::SITES].to_csv(folder / f"site-{site}/{part}.csv", index=False)
    return {"data.path": str(folder), "model": f"hf:{base}"}


def _patients(parkinsons: Path, folder: Path, seed: int) -> Flat:
    """Seeds from 100 get the first eight patients. Each lower seed gets eight others."""
    first = 1 if seed >= 100 else 1 + PATIENTS * (1 + seed)
    rows = pd.read_csv(parkinsons)
    chosen = rows[rows["subject#"].between(first, first + PATIENTS - 1)]
    chosen.to_csv(file := folder / "patients.csv", index=False)
    return {"data.path": str(file), "forget": str(first)}


def inputs(task: str, given: Namespace, folder: Path, seed: int) -> Flat:
    """Write a task's files into `folder`, from the sources on the command line."""
    folder.mkdir(parents=True, exist_ok=True)
    if task == "text":
        return _messages(given, folder, seed)
    if task == "regression":
        return _patients(given.parkinsons, folder, seed)
    if task == "cnn":
        return _images("cifar10", given.cifar10, folder, 0)
    if task == "digits":
        return _images("digits", None, folder, RANDOM_LABELS)
    return _images("fashion-mnist", given.fashion, folder, RANDOM_LABELS)
