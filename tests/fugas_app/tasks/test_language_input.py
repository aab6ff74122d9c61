"""Texts and tokenizers that would make a language model's audit say what is not so."""

import shutil

import numpy as np
import pandas as pd
import pytest

from clients.common.errors import InputError
from fugas_app.operations.tuning import gap
from tests import tiny_transformers as tiny
from tests.support import Recorder, forget, receipt, run

pytestmark = pytest.mark.slow
WORDS = ["[UNK]", "[SEP]", *"abcdefgh"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_language_model(tmp_path_factory.mktemp("model"), WORDS)


def texts(count, length=5, seed=0):
    return [" ".join(row) for row in np.random.default_rng(seed).choice(WORDS[2:], (count, length))]


def train(folder, model, sites, canaries=0):
    """`sites` has each site's texts to train on, and those to hold out. Returns the warnings."""
    for site, parts in sites.items():
        (folder / "sites" / site).mkdir(parents=True)
        for part, said in zip(("train", "test"), parts, strict=True):
            table = pd.DataFrame({"id": range(len(said)), "text": said})
            table.to_csv(folder / "sites" / site / f"{part}.csv", index=False)
    values = {"preset": "language", "model": f"hf:{model}", "data.path": str(folder / "sites")}
    values |= {"train.rounds": 1, "train.batch-size": 64, "canaries.count": canaries}
    values["clients"] = len(sites)
    run("train", folder / "run", values, reporter=(reporter := Recorder()))
    return reporter.warnings


def test_texts_with_nothing_to_predict_change_no_figure_of_the_audit(model, tmp_path):
    audits = []
    for name, idle in {"plain": [], "padded": ["", "a"] * 20}.items():
        sites = {"a": (texts(24), texts(24, seed=1) + idle), "b": (texts(4), texts(4))}
        train(tmp_path / name, model, sites)
        forget(tmp_path / name / "run", {"public-weights": True}, ["a"], method="retrain")
        audit = receipt(tmp_path / name / "run", 1)["audit"][-1]
        audits.append({key: audit[key] for key in ("mia_auc", "min_k_auc", "verdict")})
    assert audits[0] == audits[1]


def test_each_site_is_warned_of_its_own_texts_and_all_of_the_canaries(model, tmp_path):
    own = {"a": texts(4), "b": texts(99) + texts(1, 40), "c": ["a"] * 4, "d": ["x y z"] * 4}
    warnings = train(tmp_path, model, {s: (said, texts(2)) for s, said in own.items()}, canaries=1)
    starts = [
        "The model's tokenizer can hardly tell the canaries'",
        'client "b": Some texts are cut to 32 tokens',
        'client "c": Most texts have fewer than two tokens',
        'client "d": The model\'s tokenizer does not know most',
    ]
    assert [w[: len(start)] for w, start in zip(warnings, starts, strict=True)] == starts


def test_tuning_says_so_if_no_text_to_forget_has_anything_to_predict():
    row = {"status": "done", "loss": 2.0, "canary_z": 0.0}
    with pytest.raises(InputError, match="nothing to tune by"):
        gap(row, row)


def test_a_tokenizer_with_more_tokens_than_its_model_is_refused(model, tmp_path):
    smaller = tiny.save_language_model(tmp_path / "model", WORDS[:-1])
    shutil.copy(f"{model}/tokenizer.json", smaller)
    sites = {"a": (["a b"], ["a b"]), "b": (["a b", "a b", "a h"], ["a b"])}
    with pytest.raises(InputError, match=r'client "b".* more tokens than the model\'s 9\.'):
        train(tmp_path, smaller, sites)
