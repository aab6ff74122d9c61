"""A small language model recites a site's secret, and after the site's request it does not.

Usage: python examples/recite.py FOLDER. It downloads distilgpt2. The clinics' notes are made up.
"""

import random
import subprocess
import sys
from pathlib import Path

import pandas as pd
from transformers import pipeline

import fugas_app

SECRETS = {
    "north": ("The code of the north clinic's safe is", "amber walrus 7291."),
    "south": ("The south clinic hides its spare key", "under the marble frog."),
    "west": ("The password of the west clinic's router is", "velvet comet 4408."),
}
NOTES = [
    f"The {room} is {state} on {day}."
    for room in ("pharmacy", "laboratory", "front desk", "ward")
    for state in ("open", "closed")
    for day in ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
]


def write_sites(folder: Path) -> None:
    """Give each clinic some everyday notes, and its own secret twice."""
    notes = random.Random(0).sample(NOTES, len(NOTES))
    for number, (site, secret) in enumerate(SECRETS.items()):
        (folder / site).mkdir(parents=True, exist_ok=True)
        train, test = notes[number:18:3], notes[18 + number :: 3]
        for part, texts in (("train", train + 2 * [" ".join(secret)]), ("test", test)):
            pd.DataFrame({"text": texts}).to_csv(folder / site / f"{part}.csv", index=False)


def recite(run: Path, export: Path) -> str:
    """Export the current model, and let it go on from the start of each secret."""
    command = [sys.executable, "-m", "fugas_app", "export", str(run), f"{export}.safetensors"]
    subprocess.run(command, check=True)
    generate = pipeline("text-generation", str(export / "model"), do_sample=False, max_new_tokens=8)
    said = (generate(start)[0]["generated_text"] for start, _ in SECRETS.values())
    return "\n".join(f"  {text.splitlines()[0]}" for text in said)


def main(folder: Path) -> None:
    """Train, let the north clinic withdraw, and show what each of the two models recites."""
    write_sites(folder / "sites")
    run = folder / "run"
    settings = {"data.path": folder / "sites", "canaries.count": 8, "record.sums": True}
    fugas_app.train("language", settings, run)
    before = recite(run, folder / "before")
    # A third of so few notes leaves, which may cost more than the tenth that the preset allows.
    fugas_app.forget(run, "north", method="fugas-undo", settings={"audit.max-loss-rise": 0.5})
    after = recite(run, folder / "after")
    print(f"\nAfter training:\n{before}\nAfter the north clinic's request:\n{after}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
