"""Forget one site's authors. Usage: python -m results.tofu TOFU WORK [search]

Each rival's rate is searched on seed 100. WORK/tofu.csv gets those rows too.
A run that was stopped goes on. With `search`, it ends after the search.
"""

import sys
from functools import partial
from pathlib import Path

from clients.local.language_model import language_model
from clients.local.state_dict import load_named
from fugas_app.operations import commands
from fugas_app.operations.tuning import FIRST_SEED
from fugas_app.report.results import Row, read_results, write_csv
from fugas_app.store.phase import STAGES, PhaseFolder, SeedFolder
from fugas_app.store.tensors import read_arrays
from results.tofu import metrics
from results.tofu.base_model import pretrain
from results.tofu.sites import LEAVER, write_sites

SITES, AUTHORS_EACH = 4, 3
SEEDS = (0, 1, 2)
RATES = (0.0001, 0.0003, 0.001, 0.003)
SEARCHED = {"graddiff": RATES, "npo": RATES, "simnpo": RATES, "fugas": (0.01, 0.03, 0.1, 0.3)}
"""`fugas` forgets with plain SGD, where the others have AdamW."""
MOST_WIDENINGS = 2
MOST_UTILITY_LOST = 0.03
SETTINGS = {
    "data.prompt-column": "question",
    "data.text-column": "answer",
    "finetune.mode": "full",
    "finetune.last-blocks": "",
    "train.rate": 0.001,
    "unlearn.rounds": 7,  # As many as fugas-undo takes.
    "forget": LEAVER,
    "canaries.count": 0,
    "audit.relapse-rounds": 0,
    "audit.samples": 0,
}
COLUMNS = (
    *("seed", "method", "forget_quality", "retained_utility", "truth_ratio", "loss"),
    "samples_processed",
)


def measure(tofu: Path, work: Path, seed: int, methods: list[str]) -> list[Row]:
    """Compare the methods on one seed's sites, and compute TOFU's metrics of each model."""
    folder, out = work / f"sites-{seed}", work / f"seed-{seed}"
    sites = write_sites(tofu, folder, SITES, AUTHORS_EACH, seed)
    given = SETTINGS | {"model": f"hf:{work / 'base'}", "data.path": str(folder), "seeds": [seed]}
    given |= {"methods": ["retrain", *methods], "out": str(out)}
    settings, _ = commands.comparison_settings("language", given)
    commands.run_comparison(settings, out, in_process=True, report=False)
    forgotten = sites.pop(LEAVER)
    retained = [question for own in sites.values() for question in own[::3]]
    model = language_model(str(work / "base"), settings.finetune).eval()
    stored, rows, ratios = SeedFolder(out, seed), [], {}
    for row in (r for r in read_results(out) if r["method"] in ("original", *settings.methods)):
        name = row["method"]
        phase = PhaseFolder(stored.method(name) / STAGES[0])
        load_named(
            model, read_arrays((stored.pretraining if name == "original" else phase).model)[0]
        )
        ratios[name] = metrics.truth_ratios(model, forgotten)
        row["truth_ratio"] = sorted(ratios[name])[len(forgotten) // 2]
        rows.append(row | {"retained_utility": metrics.utility(model, retained)})
    for row in rows:
        row["forget_quality"] = metrics.forget_quality(ratios[row["method"]], ratios["retrain"])
    return rows


def search(tofu: Path, work: Path) -> tuple[list[Row], list[str]]:
    """Choose each rival's best forget quality, among the rates that keep the retained answers.

    If no rate does, the one that keeps most is chosen. A grid is widened beyond a best edge.
    """
    grids, rows = {method: list(rates) for method, rates in SEARCHED.items()}, dict[str, Row]()

    def merit(method: str, rate: float) -> tuple[float, float]:
        row, least = rows[f"{method}@rate={rate:g}"], rows["retrain"]["retained_utility"]
        return min(row["retained_utility"], least - MOST_UTILITY_LOST), row["forget_quality"]

    for _ in range(1 + MOST_WIDENINGS):
        labels = [f"{method}@rate={rate:g}" for method, own in grids.items() for rate in own]
        if new := [label for label in ["fugas-undo", *labels] if label not in rows]:
            rows |= {row["method"]: row for row in measure(tofu, work, FIRST_SEED, new)}
        best = {method: max(own, key=partial(merit, method)) for method, own in grids.items()}
        for method, own in grids.items():
            if best[method] in (min(own), max(own)):
                own.append(
                    float(f"{best[method] * (3 if best[method] == max(own) else 1 / 3):.1g}")
                )
    return list(rows.values()), [f"{method}@rate={rate:g}" for method, rate in best.items()]


def main(tofu: Path, work: Path, seeds: tuple[int, ...]) -> None:
    """Pretrain the base model, search the rates, and run the reported seeds."""
    if not (work / "base/model.safetensors").exists():
        pretrain(tofu, work / "base")
    rows, chosen = search(tofu, work)
    for seed in seeds:
        rows += measure(tofu, work, seed, ["fugas-undo", *chosen])
    write_csv(work / "tofu.csv", COLUMNS, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), () if sys.argv[3:] else SEEDS)
