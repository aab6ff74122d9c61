"""Language models, from a site's tables to the export."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import fugas_app
from clients.common.errors import InputError
from clients.data.planted.canary_words import SECRETS, WORDS
from clients.data.readers.sources import open_site
from fugas_app.settings.loading import build_settings
from fugas_app.settings.method_registry import methods_for
from fugas_app.store.phase import PhaseFolder
from tests import tiny_transformers as tiny
from tests.certificates import issued
from tests.grids import DeployedGrid
from tests.support import command, compare, current_model, findings, load_manifest, run

transformers = tiny.transformers
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_figures")]
SITES = ("a", "b", "c")
MARKUP = "<b>"


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    words = ["[UNK]", "[SEP]", MARKUP, *sorted({*SECRETS, *WORDS})]
    tiny.save_language_model(folder / "model", words)
    rng = np.random.default_rng(0)
    for site in SITES:
        (folder / "sites" / site).mkdir(parents=True)
        for part in ("train", "test"):
            said = [" ".join(rng.choice(words[3:], rng.integers(3, 7))) for _ in range(48)]
            table = {"id": range(24), "question": said[:24], "text": said[24:]}
            table["text"][0] = f"{MARKUP} " * 4
            pd.DataFrame(table).to_csv(folder / "sites" / site / f"{part}.csv", index=False)
    given = {"model": f"hf:{folder / 'model'}", "data.path": str(folder / "sites"), "forget": "a"}
    return given | {"preset": "language", "train.rate": 0.01, "audit.relapse-rounds": 1}


@pytest.fixture(scope="module")
def compared(values, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    longer = {"train.rounds": 16, "train.epochs": 2, "data.prompt-column": "question"}
    return out, compare(out, values | longer, report=True)


def test_undoing_takes_the_secrets_and_the_recital_where_training_on_does_not(compared):
    _, rows = compared
    original, retrain = rows["original", "original"], rows["retrain", "unlearned"]
    undone, continued = rows["fugas-undo", "unlearned"], rows["continue", "unlearned"]
    assert min(original["canary_z"], original["quantised_canary_z"]) > 5
    assert min(original["min_k_auc"], original["mia_auc"]) > 0.9
    assert original["exact_memorisation"] > 2 * retrain["exact_memorisation"]
    assert max(abs(undone[f"{kind}canary_z"]) for kind in ("", "quantised_", "relapse_")) < 3
    way = retrain["forget_loss"] - original["forget_loss"]
    assert undone["forget_loss"] - original["forget_loss"] > 0.8 * way
    assert original["verdict"] == continued["verdict"] == "not-forgotten"


def test_the_report_shows_each_models_continuation_as_text(compared):
    page = (compared[0] / "report.html").read_text()
    recited = page.partition("What the models recite")[2].partition("<details>")[0]
    assert recited.count("fugas-undo") == recited.count("the true text") == 3
    assert "&lt;b&gt; &lt;b&gt;" in recited
    assert MARKUP not in page


def test_every_method_for_the_task_runs(values, tmp_path):
    short = {"methods": "all", "train.rounds": 1, "unlearn.rounds": 1, "canaries.count": 0}
    short |= {"audit.relapse-rounds": 0, "audit.samples": 4, "train.batch-size": 24}
    rows = compare(tmp_path, values | short)
    assert {"graddiff", "npo", "simnpo", "fugas"} < {*methods_for("language")}
    assert {method for method, _ in rows} == {"original", *methods_for("language")}
    trained_on = rows["continue", "unlearned"]["forget_loss"]
    for rival in ("graddiff", "npo", "simnpo"):
        assert rows[rival, "unlearned"]["forget_loss"] > trained_on


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_requests_a_purge_and_an_export_that_gives_the_runs_own_loss(
    values, tmp_path, capsys, mode
):
    out, given = tmp_path / "run", {k: v for k, v in values.items() if k != "preset"}
    changes = {"train.rounds": 4, "finetune.mode": mode, "finetune.last-blocks": ""}
    changes |= {"record.sums": True}
    fugas_app.train("language", given | changes, out)
    (tmp_path / "ids.txt").write_text("1\n2\n")
    how = {"method": "fugas-undo", "settings": {"audit.max-loss-rise": 1}}
    some = fugas_app.forget(out, samples={"b": tmp_path / "ids.txt"}, **how)
    whole = fugas_app.forget(out, "a", **how)
    assert [receipt["forgotten"]["training-samples"] for receipt in (some, whole)] == [2, 24]
    assert "no-planted-test" in findings(out, 1)
    with pytest.raises(InputError, match="has no classes"):
        fugas_app.forget(out, classes="all")
    file = tmp_path / "export.safetensors"
    for words in (["purge", out, "--yes"], ["verify", out], ["export", out, file, "--force"]):
        assert command(capsys, *words)[0] == 0
    _, checked, _ = command(capsys, "check", file, "--run", out, "--client", "a", "--json")
    assert json.loads(checked)["canary_z"] == pytest.approx(whole["audit"][-1]["canary_z"])
    certificate = issued(out, 2)
    assert {"canary-reading", "models-purged"} <= certificate.codes.keys()
    assert "starting-point" in certificate.codes
    assert "not-purged" not in {*certificate.codes, *issued(out, 1).codes}
    for folder in (tmp_path / "export").iterdir():
        assert certificate.certifies(folder)
        _, said, _ = command(capsys, "check", folder, "--run", out, "--client", "a", "--json")
        assert json.loads(said) == pytest.approx(json.loads(checked), abs=1e-3)

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export/model")
    losses, counts = [], []
    for site in ("b", "c"):
        for text in pd.read_csv(f"{values['data.path']}/{site}/test.csv")["text"]:
            ids = tokenizer(text, return_tensors="pt")["input_ids"]
            with torch.no_grad():
                losses.append(float(model(ids, labels=ids).loss))
            counts.append(ids.shape[1] - 1)
    assert np.average(losses, weights=counts) == pytest.approx(whole["audit"][-1]["loss"], 1e-5)
    sent = PhaseFolder(current_model(out).parent).weights()
    assert (sum(array.size for array in sent) < model.num_parameters() / 2) == (mode == "lora")


def test_a_real_site_sends_no_text_even_in_a_comparison(values, tmp_path):
    sources = [{"client-id": site, "data": f"{values['data.path']}/{site}"} for site in SITES]
    short = {"methods": "continue", "train.rounds": 1, "unlearn.rounds": 1, "canaries.count": 0}
    run("compare", tmp_path, values | short | {"data.path": ""}, DeployedGrid(sources))
    scores = [PhaseFolder(file.parent).scores() for file in tmp_path.rglob("scores.safetensors")]
    assert len(scores) > 1
    assert all("member_loss" in one.arrays for one in scores)
    assert not any(tally.continuations for one in scores for tally in one.tallies.values())
    assert load_manifest(tmp_path).form.task == "language"


def test_a_table_needs_no_label_and_may_have_one_column(tmp_path):
    (file := tmp_path / "site.csv").write_text('text\n"one, two"\nthree\n"four\nfive"\n')
    data = build_settings("language", {"data.holdout": 0.001}).data
    read = open_site(str(file), "a", data).train.inputs()
    assert [item["text"] for item in read] == ["one, two", "three", "four\nfive"]
    file.write_text("body\nhello\n")
    with pytest.raises(InputError, match=r"Set data\.text-column"):
        open_site(str(file), "a", data)
