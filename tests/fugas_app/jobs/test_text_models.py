"""Tests text classification, with a tiny transformer and with a real one if it is in the cache."""

import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from clients import build_model
from clients.common.errors import InputError
from fugas_app.cli import check, export
from fugas_app.store.phase import PhaseFolder
from tests.grids import SimulatedGrid
from tests.sites import write_rows
from tests.support import compare, forget, receipt, run

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

pytestmark = pytest.mark.slow

REAL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = {"pets": "cat dog fish bird", "food": "rice soup bread cake", "work": "desk boss mail job"}
FILLERS = "my the a is was new old good bad very here there now then".split()  # noqa: SIM905


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(TOPICS), count).tolist()
    said = (
        [*rng.choice(FILLERS, rng.integers(2, 7)), rng.choice(TOPICS[t].split())] for t in labels
    )
    return [" ".join(words) for words in said], labels


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cf", "mn", "bb", *FILLERS]
    words += " ".join(TOPICS.values()).split()
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(
        folder / "tiny"
    )
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.2, **sizes)
    transformers.BertModel(config).save_pretrained(folder / "tiny")
    texts, labels = sentences(600)
    write_rows(
        folder / "texts.csv", [{"Note": t, "label": n} for t, n in zip(texts, labels, strict=True)]
    )
    values = {"model": str(folder / "tiny"), "data.path": str(folder / "texts.csv"), "clients": 3}
    values |= {"data.text-column": "note", "train.optimizer": "adamw", "train.rate": 0.01}
    return values | {
        "train.rounds": 8,
        "train.measure-every": 0,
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
    assert (original["verdict"], retrain["verdict"]) == ("not-forgotten", "forgotten")


def test_the_tracer_is_learnt_from_text_and_a_site_reads_it_in_the_export(values, tmp_path):
    out = tmp_path / "run"
    # Labels that say nothing of their texts can only be learnt by heart.
    texts, labels = sentences(600)[0], sentences(600, seed=1)[1]
    rows = [{"note": text, "label": name} for text, name in zip(texts, labels, strict=True)]
    write_rows(tmp_path / "texts.csv", rows)
    changes = {"data.path": str(tmp_path / "texts.csv"), "clients": 2, "train.epochs": 2}
    run("train", out, values | changes | {"tracer.strength": 2, "finetune.mode": "full"})
    forget(out, {"audit.max-accuracy-drop": 1}, clients=["0"], method="retrain@rounds=3")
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

    run("train", out, values | changes, SimulatedGrid(3, weigh))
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
