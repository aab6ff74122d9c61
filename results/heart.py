"""The four hospitals, beside a logistic regression on their pooled rows. Usage: heart.py FOLDER"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fugas_app
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_site
from fugas_app.audit.measures import accuracy
from fugas_app.report.results import write_csv
from fugas_app.settings.loading import build_settings
from fugas_app.store.phase import PhaseFolder
from strategies import UNDO

SEEDS = (0, 1, 2)
SUMS = {"record.sums": True}


def pooled_accuracy(folder: str) -> float:
    """Fit a logistic regression to all sites' training rows, and score it on the held-out ones."""
    data = build_settings("heart", {"data.path": folder}).data
    sites = [open_site(str(path), client, data) for client, path in site_entries(data).items()]
    (x, y), (held_x, held_y) = (
        (np.vstack([part.inputs() for part in parts]), np.concatenate([p.labels for p in parts]))
        for parts in ([site.train for site in sites], [site.test for site in sites])
    )
    categories = [place for place, name in enumerate(sites[0].columns) if name in data.categories]
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), categories), remainder=numbers
    )
    return float(
        make_pipeline(columns, LogisticRegression(max_iter=1000)).fit(x, y).score(held_x, held_y)
    )


def main(folder: str) -> None:
    """Train on the hospitals and forget one, for each seed, and write heart.csv."""
    rows, pooled = [], pooled_accuracy(folder)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as out:
            fugas_app.train("heart", {"data.path": folder, "seeds": seed, **SUMS}, out)
            tallies = PhaseFolder(Path(out, "training-1")).scores().tallies.values()
            receipt = fugas_app.forget(out, clients="processed.va", method=UNDO) or {}
            row = {"seed": seed, "pooled": pooled, "federated": accuracy(tallies).value}
        before, after = receipt["audit"][0], receipt["audit"][-1]
        rows.append(
            row
            | {
                "before": before["accuracy"],
                "after": after["accuracy"],
                "verdict": after["verdict"],
            }
        )
    write_csv(Path(__file__).with_name("heart.csv"), list(rows[0]), rows)


if __name__ == "__main__":
    main(sys.argv[1])
