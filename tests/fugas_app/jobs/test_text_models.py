"""Tests text classification, with a tiny transformer and with a real one if it is in the cache."""

import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from clients import build_model
from clients.common.errors import InputError
from clients.protocol.data_settings import DataSettings
from clients.protocol.reader_rules import rules_of
from clients.protocol.schema import Schema
from fugas_app.cli import check, export
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from tests.certificates import issued
from tests.grids import SimulatedGrid
from tests.sites import write_rows
from tests.support import NO_CURVES, Recorder, compare, forget, receipt, run
from tests.tiny_transformers import model_of, peft, save, sentences, transformers

pytestmark = pytest.mark.slow

REAL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    save(folder / "tiny", "bert")
    texts, labels = sentences(600)
    write_rows(
        folder / "texts.csv", [{"Note": t, "label": n} for t, n in zip(texts, labels, strict=True)]
    )
    values = {"model": str(folder / "tiny"), "data.path": str(folder / "texts.csv"), "clients": 3}
    values |= {"data.text-column": "note", "train.optimizer": "adamw", "train.rate": 0.01}
    return values | {
        "train.rounds": 8,
        **NO_CURVES,
        "recover.rounds": 0,
        "audit.relapse-rounds": 0,
    }


def test_a_backdoor_takes_in_text_and_is_removed(values, tmp_path):
    rows = compare(
        tmp_path,
        values | {"methods": "retrain", "audit.second-retrain": False, "finetune.mode": "full"},
    )
    original, retrain = rows["original", "original"], rows["retrain", "unlearned"]
    assert original["asr"] > 0.7 > 0.2 > retrain["asr"]
    assert (original["verdict"], retrain["verdict"]) == ("not-forgotten", "backdoor-removed")


def test_the_tracer_is_learnt_from_text_and_a_site_reads_it_in_the_export(values, tmp_path):
    out = tmp_path / "run"
    # Labels that say nothing of their texts can only be learnt by heart.
    texts, labels = sentences(600)[0], sentences(600, seed=1)[1]
    rows = [{"note": text, "label": name} for text, name in zip(texts, labels, strict=True)]
    write_rows(tmp_path / "texts.csv", rows)
    changes = {"data.path": str(tmp_path / "texts.csv"), "clients": 2, "train.epochs": 2}
    run("train", out, values | changes | {"tracer.strength": 2, "finetune.mode": "full"})
    forget(out, {"public-weights": True}, clients=["0"], method="retrain@rounds=3")
    before, after = (receipt(out, 1)["audit"][place]["tracer_z"] for place in (0, -1))
    assert before > 5 > 2.5 > abs(after)
    export.export(out, file := tmp_path / "model.safetensors")
    trace = check.read_trace(file, check.CheckedData(run=out, client="0"))
    assert trace.score / trace.variance**0.5 == pytest.approx(after, abs=1e-3)


@pytest.mark.parametrize(
    ("mode", "changing"),
    [
        ("head", {"classifier"}),
        ("lora", {"classifier", "lora_A", "lora_B"}),
        ("lora-b", {"classifier", "lora_B"}),
    ],
)
def test_each_mode_stores_only_what_it_trains(values, tmp_path, mode, changing):
    run("train", tmp_path, values | {"finetune.mode": mode, "train.rounds": 1})
    names = load_file(tmp_path / "training-1/model.safetensors")
    assert {next(word for word in changing if word in name) for name in names} == changing


def test_padding_does_not_change_a_texts_logits(values):
    model, texts = build_model(f"hf:{values['model']}", (0,), 3).eval(), sentences(20)[0]
    torch.testing.assert_close(
        model(texts), torch.cat([model([text]) for text in texts]), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("real", [False, True])
def test_lora_learns_forgets_and_exports_for_transformers_and_peft(values, tmp_path, real):
    from huggingface_hub import try_to_load_from_cache

    base, changes = values["model"], {"train.rounds": 12, "train.rate": 0.02}
    if real:
        if not isinstance(stored := try_to_load_from_cache(REAL, "model.safetensors"), str):
            pytest.skip(f"needs {REAL} in the Hugging Face cache")
        base = stored.rpartition("/")[0]
        changes = {
            "model": f"hf:{REAL}",
            "data.train-size": 96,
            "data.test-size": 30,
            "train.rounds": 3,
        }
        changes |= {"train.batch-size": 8, "train.rate": 0.003}
    out, sizes = tmp_path / "run", []

    def weigh(config, message, reply):
        sizes.extend(sum(r.count_bytes() for r in m.content.values()) for m in (message, reply))
        return reply

    run("train", out, values | changes | {"record.sums": True}, SimulatedGrid(3, weigh))
    forget(out, {"audit.max-accuracy-drop": 0.2}, clients=["0"])
    trainable = sum(array.nbytes for array in PhaseFolder(out / "training-1").weights())
    assert not real or max(sizes) < 1.2 * trainable
    export.export(out, tmp_path / "ours.safetensors")
    texts, labels = sentences(40, seed=1)
    ours = build_model(f"hf:{base}", (0,), 3).eval()
    ours.load_state_dict(load_file(tmp_path / "ours.safetensors"))
    kind = transformers.AutoModelForSequenceClassification
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours/model")(
        texts, padding=True, return_tensors="pt"
    )
    whole = kind.from_pretrained(tmp_path / "ours/model")
    adapted = peft.PeftModel.from_pretrained(
        kind.from_pretrained(base, num_labels=3), tmp_path / "ours/adapter"
    )
    for theirs in (whole, adapted):
        torch.testing.assert_close(theirs.eval()(**tokens).logits, ours(texts), atol=1e-3, rtol=0)
    named = [whole.config.id2label[n] for n in ours(texts).argmax(1).tolist()]
    assert np.mean(np.array(named) == labels) > 0.8
    adapter = json.loads((tmp_path / "ours/adapter/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == (REAL if real else base)


def test_a_missing_extra_or_a_wrong_model_is_named(values, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Set model to hf:NAME for text"):
        run("train", tmp_path, values | {"model": "auto"})
    with pytest.raises(InputError, match=r"Set data\.text-column"):
        run("train", tmp_path, {"model": values["model"]})
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match=r'pip install "\.\[text\]"'):
        run("train", tmp_path, values)


ORDER = ("work", "Pets", "food")
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def finished(values, tmp_path_factory):
    """The settings for a classifier that is right already, and whose labels are not sorted."""
    model = model_of("bert", CLASSIFIER, id2label=dict(enumerate(ORDER)))
    texts, labels = sentences(300)
    tokens = transformers.AutoTokenizer.from_pretrained(values["model"])(
        texts, padding=True, return_tensors="pt"
    )
    targets = torch.tensor([[name.lower() for name in ORDER].index(label) for label in labels])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        model(**tokens, labels=targets).loss.backward()
        optimizer.step()
    folder = save(tmp_path_factory.mktemp("finished"), "bert", model)
    lean = {"train.rounds": 1, "train.rate": 1e-6, "data.train-size": 30, "data.test-size": 60}
    return values | lean | {"model": folder}


def accuracy_and_warnings(out, values):
    run("train", out, values, reporter=(reporter := Recorder()))
    about_the_model = [warning for warning in reporter.warnings if "model" in warning]
    return PhaseFolder(out / "training-1").rows()[-1]["accuracy"], about_the_model


def test_a_finished_classifier_keeps_its_labels_through_a_run_and_its_export(finished, tmp_path):
    assert accuracy_and_warnings(tmp_path / "run", finished | {"finetune.head-gain": 160}) == (
        1,
        [],
    )
    export.export(tmp_path / "run", tmp_path / "ours.safetensors")
    texts, labels = sentences(20, seed=1)
    before, after = (
        transformers.pipeline("text-classification", folder)(texts)
        for folder in (finished["model"], str(tmp_path / "ours/model"))
    )
    assert [found["label"] for found in after] == labels
    assert [f["score"] for f in after] == pytest.approx([f["score"] for f in before], abs=1e-3)


def test_a_finished_classifier_keeps_a_class_that_the_data_lacks(finished, tmp_path):
    rows = [{"note": t, "label": n} for t, n in zip(*sentences(600), strict=True) if n != "work"]
    write_rows(tmp_path / "two.csv", rows)
    values = finished | {"data.path": str(tmp_path / "two.csv")}
    assert accuracy_and_warnings(tmp_path / "run", values) == (1, [])
    assert load_manifest(tmp_path / "run").form.classes == ("work", "pets", "food")


def test_labels_that_are_not_the_classifiers_are_warned_of_or_refused(finished, tmp_path):
    renamed = finished | {"data.label-map": "work=0,pets=1,food=2"}
    accuracy, (warning,) = accuracy_and_warnings(tmp_path / "renamed", renamed)
    assert (accuracy, '"0" as "work", "1" as "Pets", "2" as "food"' in warning) == (1, True)
    joined = finished | {"data.label-map": "pets=home,food=home"}
    assert "last layer starts anew" in accuracy_and_warnings(tmp_path / "joined", joined)[1][0]
    with pytest.raises(InputError, match=r"set data\.classes=work,pets,food"):
        run("train", tmp_path / "sorted", finished | {"data.classes": "food,pets,work"})


def test_a_comparison_begun_with_sorted_classes_keeps_them(finished, tmp_path, monkeypatch):
    values = finished | {"methods": "retrain", "audit.second-retrain": False}
    values |= {"backdoor.plant": False}
    with monkeypatch.context() as earlier:
        earlier.setattr(DataSettings, "rules", rules_of(1))
        earlier.setattr(Schema, "rules", rules_of(1))
        before = compare(tmp_path, values)["original", "original"]
    stored = json.loads((tmp_path / "manifest.json").read_text())
    del stored["form"]["reader_version"]
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    rows = compare(tmp_path, values | {"methods": "continue"})
    assert load_manifest(tmp_path).form.classes == ("food", "pets", "work")
    assert rows["continue", "unlearned"]["accuracy"] == before["accuracy"] < 0.5


def test_texts_that_the_tokenizer_does_not_know_are_warned_of(values, tmp_path):
    rows = [{"note": f"猫 {n} 狗", "label": n % 2} for n in range(30)]
    write_rows(tmp_path / "other.csv", rows)
    changes = {"data.path": str(tmp_path / "other.csv"), "train.rounds": 1}
    (warning,) = accuracy_and_warnings(tmp_path / "run", values | changes)[1]
    assert "tokenizer does not know 100%" in warning


def test_the_exported_folders_are_tied_to_the_certificate_and_can_be_checked(values, tmp_path):
    out, file = tmp_path / "run", tmp_path / "ours.safetensors"
    planted = {"canaries.count": 8, "data.train-size": 60, "data.test-size": 9}
    run("train", out, values | planted | {"train.rounds": 1})
    forget(out, {"public-weights": True}, clients=["0"], method="retrain")
    export.export(out, file)
    certificate, subject = issued(out, 1), check.CheckedData(run=out, client="1")
    assert "pretrained" in certificate.codes
    expected = check.read_traces(file, subject)["canary"].score
    for name in ("model", "model/model.safetensors", "adapter"):
        assert certificate.certifies(tmp_path / "ours" / name)
        found = check.read_traces(tmp_path / "ours" / name, subject)["canary"].score
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-3)
    (tmp_path / "ours/model/pytorch_model.bin").write_bytes(b"an earlier model")
    export.export(out, file)
    assert not certificate.certifies(tmp_path / "ours/model")
    assert certificate.certifies(tmp_path / "ours/adapter")


def test_canaries_join_texts_that_carry_the_tracer(values, tmp_path):
    planted = {"canaries.count": 8, "tracer.strength": 0.25, "data.train-size": 60}
    run("train", tmp_path, values | planted | {"train.rounds": 1, "data.test-size": 9})
    export.export(tmp_path, tmp_path / "model.safetensors")
    subject = check.CheckedData(run=tmp_path, client="0")
    traces = check.read_traces(tmp_path / "model.safetensors", subject)
    stored = PhaseFolder(tmp_path / "training-1")
    assert traces["canary"] == stored.scores().tallies["0"].kept_canaries
    assert stored.rows()[0]["samples"] == 60 + 3 * 8 * 4
