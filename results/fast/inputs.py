"""Cut each public data set down to the part that the regimes use."""

from pathlib import Path
from typing import Any

import pandas as pd

from results.fast.models import write_gpt2

INTENTS, PATIENTS = 8, 8


def _banking77(source: Path, name: str, folder: Path) -> None:
    train, test = (pd.read_csv(source / f"{part}.csv") for part in ("train", "test"))
    train, test = (rows.rename(columns={"category": "label"}) for rows in (train, test))
    if name == "intents":
        chosen = sorted(set(train.label))[:INTENTS]
        train, test = (rows[rows.label.isin(chosen)] for rows in (train, test))
        train = train.sample(96, random_state=0)
    else:
        shuffled = train[["text"]].sample(frac=1, random_state=0)
        train, test = shuffled[:500], test[["text"]].sample(500, random_state=0)
        write_gpt2(folder.with_name("gpt2"), list(shuffled.text[500:]))
    folder.mkdir()
    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)


def data_settings(name: str, sources: Path, work: Path) -> dict[str, Any]:
    """Return the settings that point at a data set, and write its part on first use."""
    own = work / name
    if name in ("intents", "messages"):
        if not own.exists():
            _banking77(sources / "banking77", name, own)
        return {"data.path": str(own)} | (
            {"model": f"hf:{work / 'gpt2'}"} if name == "messages" else {}
        )
    if name == "parkinsons":
        if not (file := own.with_suffix(".csv")).exists():
            rows = pd.read_csv(sources / "parkinsons_updrs.csv")
            rows[rows["subject#"] <= PATIENTS].to_csv(file, index=False)
        return {"data.path": str(file)}
    whole = {"cifar10": "cifar10.npz", "heart": "heart"}
    return {"data.path": str(sources / whole[name])} if name in whole else {}
