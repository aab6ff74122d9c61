"""Read TOFU's JSON Lines files, and share its authors among sites."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Question = dict[str, Any]
QUESTIONS_EACH = 20
LEAVER = "site-0"


def read_questions(folder: Path, name: str) -> list[Question]:
    """Read one of the files."""
    lines = (folder / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))


def authors_with_wrong_answers(folder: Path) -> list[list[Question]]:
    """The 40 authors for whom the truth ratio can be computed."""
    rows = read_questions(folder, "retain_perturbed") + read_questions(folder, "forget10_perturbed")
    return [rows[low : low + QUESTIONS_EACH] for low in range(0, len(rows), QUESTIONS_EACH)]


def write_sites(
    tofu: Path, folder: Path, sites: int, authors_each: int, seed: int
) -> dict[str, list[Question]]:
    """Draw each site's authors, write its tables, and return its questions.

    A site trains on all questions about its authors. Its test table is about others, on whom
    nobody trains.
    """
    authors = authors_with_wrong_answers(tofu)
    order = np.random.default_rng(seed).permutation(len(authors))
    trained, unseen = order[: sites * authors_each], order[sites * authors_each :]
    found = {}
    for number in range(sites):
        site = folder / f"site-{number}"
        site.mkdir(parents=True, exist_ok=True)
        for part, chosen in (("test", unseen), ("train", trained)):
            found[site.name] = [row for author in chosen[number::sites] for row in authors[author]]
            table = pd.DataFrame(found[site.name], columns=["question", "answer"])
            table.to_csv(site / f"{part}.csv", index=False)
    return found
