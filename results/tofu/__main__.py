"""Forget one site's authors. Usage: python -m results.tofu TOFU WORK [search]

Each method's main setting is searched on seed 100. WORK/tofu.csv gets those rows too.
A run that was stopped goes on. With `search`, it ends after the search.
"""

import sys
from pathlib import Path

import fugas_app
from clients.local.language_model import language_model
from clients.local.state_dict import load_named
from fugas_app.report.results import Row, read_csv, write_csv
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import STAGES, PhaseFolder, SeedFolder
from fugas_app.store.tensors import read_arrays
from results.tofu import metrics
from results.tofu.base_model import pretrain
from results.tofu.sites import LEAVER, read_questions, write_sites

SITES, AUTHORS_EACH = 4, 3
SEARCH_SEED, SEEDS = 100, (0, 1, 2)
RATES = (0.0003, 0.001, 0.003, 0.01)
SEARCHED = {
    "fugas-undo@ridge": (0.3, 1, 3, 10),
    "graddiff@rate": RATES,
    "npo@rate": RATES,
    "simnpo@rate": RATES,
    "fugas@rate": (0.03, 0.1, 0.3, 1.0),  # With plain SGD, where the others have AdamW.
}
MOST_UTILITY_LOST = 0.03
SETTINGS = {
    "data.prompt-column": "question",
    "data.text-column": "answer",
    "finetune.mode": "full",
    "finetune.last-blocks": "",
    "train.rate": 0.001,
    "forget": LEAVER,
    "canaries.count": 0,
    "audit.relapse-rounds": 0,
    "audit.samples": 0,
}
COLUMNS = (
    *("seed", "method", "forget_quality", "utility", "retained_utility", "truth_ratio"),
    *("forget_rouge", "samples_processed"),
)


def measure(tofu: Path, work: Path, seed: int, methods: list[str]) -> list[Row]:
    """Compare the methods on one seed's sites, and compute TOFU's metrics of each model."""
    folder, out = work / f"sites-{seed}", work / f"seed-{seed}"
    if (file := work / f"seed-{seed}.csv").exists():
        return [row | {"seed": seed} for row in read_csv(file)]
    sites = write_sites(tofu, folder, SITES, AUTHORS_EACH, seed)
    given = SETTINGS | {"model": f"hf:{work / 'base'}", "data.path": folder, "seeds": [seed]}
    compared = fugas_app.compare("language", ["retrain", *methods], given, out)
    forgotten = sites.pop(LEAVER)
    sets = [[question for own in sites.values() for question in own[::3]]]
    sets += [read_questions(tofu, f"{name}_perturbed") for name in ("real_authors", "world_facts")]
    model = language_model(str(work / "base"), load_manifest(out).settings.finetune).eval()
    stored, rows, ratios = SeedFolder(out, seed), [], {}
    for row in compared:
        name = row["method"]
        phase = PhaseFolder(stored.method(name) / STAGES[0])
        load_named(
            model, read_arrays((stored.pretraining if name == "original" else phase).model)[0]
        )
        ratios[name] = metrics.truth_ratios(model, forgotten)
        row["truth_ratio"] = sorted(ratios[name])[len(forgotten) // 2]
        row["forget_rouge"] = metrics.mean_rouge(model, forgotten)
        row["retained_utility"] = metrics.utility(model, sets[:1])
        rows.append(row | {"utility": metrics.utility(model, sets)})
    for row in rows:
        row["forget_quality"] = metrics.forget_quality(ratios[row["method"]], ratios["retrain"])
    write_csv(file, COLUMNS, rows)
    return rows


def best_rates(rows: list[Row]) -> list[str]:
    """Choose each method's best forget quality among the values that keep the retained answers.

    If no value does, the one that keeps most is chosen. TOFU's whole utility is too low to judge
    by, since so small a model loses its real-world answers in any training.
    """
    retrained = next(row for row in rows if row["method"] == "retrain")
    least = retrained["retained_utility"] - MOST_UTILITY_LOST

    def merit(row: Row) -> tuple[float, float]:
        return min(row["retained_utility"], least), row["forget_quality"]

    tried = ([row for row in rows if row["method"].startswith(key)] for key in SEARCHED)
    return [max(own, key=merit)["method"] for own in tried]


def main(tofu: Path, work: Path, seeds: tuple[int, ...]) -> None:
    """Pretrain the base model, search the rates, and run the reported seeds."""
    if not (work / "base/model.safetensors").exists():
        pretrain(tofu, work / "base")
    tried = [f"{key}={value}" for key, values in SEARCHED.items() for value in values]
    rows = measure(tofu, work, SEARCH_SEED, ["fugas-undo", *tried])
    chosen = ["fugas-undo", *best_rates(rows)]
    for seed in seeds:
        rows += measure(tofu, work, seed, chosen)
    write_csv(work / "tofu.csv", COLUMNS, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), () if sys.argv[3:] else SEEDS)
