"""What trains can be exported, and what would be ignored or has changed is refused."""

import json
import os
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fugas_app
from clients import build_regressor, predict_exact, prepare_rows
from clients.common.errors import InputError
from clients.local.image_classifier import image_classifier
from clients.local.pretrained import load_from_hub
from clients.protocol.data_settings import FinetuneSettings
from fugas_app.cli.export import export
from fugas_app.settings.loading import build_settings, parse_value
from tests import tiny_image_models as images
from tests import tiny_transformers as tiny
from tests.sites import LEAN
from tests.support import current_model, forget_cached_data

transformers = tiny.transformers
pytestmark = pytest.mark.slow
ANSWERS = {"a": "room 7", "b": "mat", "c": "key room"}


def chat(site, number):
    turns = [("user", f"{site} {number}?"), ("assistant", ANSWERS[site])]
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture
def values(tmp_path):
    tokenizer = tiny.trained_tokenizer("bytes", tiny.CHAT_TEMPLATE)
    sizes = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 0}
    model = tiny.model_of("llama", transformers.AutoModelForCausalLM, **sizes)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    for site in ANSWERS:
        (folder := tmp_path / "sites" / site).mkdir(parents=True)
        for part, numbers in {"train": range(8), "test": range(8, 10)}.items():
            rows = (json.dumps({"messages": chat(site, number)}) for number in numbers)
            (folder / f"{part}.jsonl").write_text("\n".join(rows))
    return {
        "model": f"hf:{tmp_path / 'model'}",
        "data.path": str(tmp_path / "sites"),
        "data.text-column": "messages",
        "canaries.count": 0,
        "train.rounds": 1,
    }


def test_a_chat_model_forgets_a_site_and_its_export_answers_in_a_chat(values, tmp_path):
    def answers(name):
        export(out, tmp_path / f"{name}.safetensors")
        pipe = transformers.pipeline("text-generation", str(tmp_path / name / "model"))
        replies = (pipe(chat(s, 1)[:1], max_new_tokens=4, do_sample=False) for s in ANSWERS)
        return [reply[0]["generated_text"][-1]["content"] for reply in replies]

    longer = {"finetune.mode": "full", "finetune.last-blocks": "", "public-weights": True}
    longer |= {"train.rounds": 40, "train.optimizer": "sgd", "train.rate": 0.2}
    fugas_app.train("language", values | longer, out := tmp_path / "run")
    assert answers("before") == list(ANSWERS.values())
    receipt = fugas_app.forget(out, "a", method="retrain")
    first, *others = answers("after")
    assert (first in others, others) == (True, ["mat", "key room"])

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "after/model")
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(tmp_path / "after/model"), []
    for turns in (chat(site, number) for site in "bc" for number in (8, 9)):
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
        asked = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids)
        logits = model(ids).logits[0, asked - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[0, asked:], reduce=False).tolist()
    assert receipt["audit"][-1]["loss"] == pytest.approx(np.mean(losses), rel=1e-3)


def as_adapter(folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tiny.peft.get_peft_model(base, tiny.peft.LoraConfig()).save_pretrained(folder)


def as_bart(folder):
    tiny.model_of("bart", transformers.AutoModelForSeq2SeqLM).save_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "settings", "named"),
    [
        (as_adapter, {}, "adapter"),
        (as_bart, {}, "not a causal"),
        (str, {"finetune.targets": "q_proj,lm_head"}, '"lm_head"'),
        (str, {"finetune.targets": "q_proj,vproj"}, '"vproj"'),
        (str, {"finetune.targets": "q_proj", "finetune.mode": "full"}, "finetune.targets"),
        (str, {"finetune.rank": 4, "finetune.mode": "full"}, "finetune.rank"),
        (str, {"finetune.image-size": 16}, "finetune.image-size"),
        (str, {"data.label-column": "answer"}, "data.label-column"),
        (str, {"data.grey": True}, "data.grey"),
        (str, {"data.ignore-columns": "Messages"}, "data.ignore-columns"),
    ],
)
def test_a_model_or_setting_that_would_fail_later_is_refused_before_training(
    values, tmp_path, change, settings, named
):
    change(tmp_path / "model")
    with pytest.raises(InputError, match=named):
        fugas_app.train("language", values | settings, tmp_path / "run")
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_a_model_that_its_library_cannot_save_is_refused_before_training(
    values, tmp_path, monkeypatch
):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "save_pretrained", lambda *_: 1 / 0)
    with pytest.raises(InputError, match="division by zero"):
        fugas_app.train("language", values, tmp_path / "run")
    assert not list((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.parametrize("key", ["finetune.rank", "finetune.max-tokens", "data.categories"])
def test_a_built_in_model_on_digits_refuses_what_it_would_ignore(tmp_path, key):
    with pytest.raises(InputError, match=key):
        fugas_app.train(None, {key: 20, "train.rounds": 1}, tmp_path)


def test_another_tokenizer_or_template_is_noticed(values, tmp_path):
    fugas_app.train("language", values, out := tmp_path / "run")
    before = current_model(out)
    (tmp_path / "model/chat_template.jinja").write_text(tiny.CHAT_TEMPLATE.replace(":", " "))
    forget_cached_data()
    with pytest.raises(InputError, match="tokenizer"):
        fugas_app.train(None, {"train.rounds": 2}, out)
    assert current_model(out) == before


def test_no_model_is_named_to_the_conversion_service(monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    assert load_from_hub("a/b", lambda _: os.environ.get("DISABLE_SAFETENSORS_CONVERSION")) == "1"


@pytest.mark.parametrize("side", [None, 16])
@pytest.mark.parametrize("family", ["timm", "timm-vit", "resnet", "vit"])
def test_an_export_prepares_an_oblong_picture_as_the_run_did(tmp_path, family, side):
    if family == "timm-vit":
        vit = images.timm.create_model("test_vit", num_classes=3)
        images.timm.models.save_for_hf(vit, tmp_path / "start", safe_serialization=True)
    name = (
        f"timm:{tmp_path / 'start'}" if "-" in family else images.saved(tmp_path / "start", family)
    )
    how = FinetuneSettings(mode="full", image_size=None if family == "vit" else side)
    model = image_classifier(name, 3, how, (0,), (1,)).eval()
    picture, fed = images.picture(1).resize((90, 30)), []
    model.network.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0]))
    model(torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None] / 255)
    (folder,) = model.save_folders(tmp_path, "abc")
    if family.startswith("timm"):
        loaded = images.timm.create_model(f"local-dir:{folder}", pretrained=True)
        config = images.timm.data.resolve_model_data_config(loaded)
        theirs = images.timm.data.create_transform(**config)(picture)[None]
        assert loaded.eval()(theirs).shape == (1, 3)
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        theirs = processor(picture, return_tensors="pt")["pixel_values"]
    assert (theirs - fed[0]).abs().max() < 0.05


MODEL = '''
from torch import nn
from blocks import block

def rows():
    return [1, 2, 3]

def make(input_shape, num_classes):
    """A model."""
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 8), block(), nn.Linear(8, num_classes))
'''


def test_a_federation_notices_an_edit_of_its_model_and_of_nothing_else(tmp_path, monkeypatch):
    def train(rounds, model=MODEL, layer="ReLU"):
        (tmp_path / "blocks.py").write_text(
            f"from torch import nn\ndef block(): return nn.{layer}()"
        )
        (file := tmp_path / "mine.py").write_text(model)
        for module in (str(file), "blocks"):
            sys.modules.pop(module, None)
        values = LEAN | {"model": f"{file}:make", "clients": 2, "data.train-size": 40}
        fugas_app.train(None, values | {"train.rounds": rounds}, tmp_path / "run")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    train(1)
    train(2, MODEL.replace("2, 3]", "3]  # Less.").replace("A model", "Ours"))
    for edit in ({"model": MODEL.replace("block(),", "nn.Tanh(),")}, {"layer": "Tanh"}):
        with pytest.raises(InputError, match="has changed"):
            train(3, **edit)


@pytest.mark.parametrize("mode", ["rounds", "exact"])
def test_a_column_far_from_zero_is_learnt_from(tmp_path, mode):
    seconds = np.random.default_rng(0).integers(0, 3000, 120)
    table = pd.DataFrame({"clock": 1_750_000_000 + seconds, "id": range(120), "y": seconds / 300})
    table.to_csv(file := tmp_path / "a.csv", index=False)
    values = {"task": "regression", "data.path": file, "data.label-column": "y", "clients": 2}
    fugas_app.train(None, values | {"train.mode": mode}, tmp_path / "run")
    export(tmp_path / "run", file := tmp_path / "a.safetensors")
    rows = table[["clock"]].to_dict("records")
    if mode == "exact":
        found = [answer["prediction"] for answer in predict_exact(file, rows)]
    else:
        (model := build_regressor("mlp", (1,))).load_state_dict(load_file(file))
        found = model(torch.from_numpy(prepare_rows(file, rows))).flatten().tolist()
    assert (table["y"] - found).abs().mean() < table["y"].std() / 5


def test_a_key_of_many_parts_is_refused_before_it_is_parsed(tmp_path):
    (file := tmp_path / "a.toml").write_text("seeds = [0]\n" + "a . 'b'.\"c\"." * 3000 + "d = 1")
    with pytest.raises(InputError, match="line 2"):
        build_settings(str(file), {})
    assert parse_value(text := "[1]\n" + "a." * 20_000 + "b = 1") == text
