"""Exact heads on frozen text and image models, and the fine-tuning of image models."""

import sqlite3
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fugas_app
from clients import build_model, predict_exact
from clients.common.errors import InputError
from clients.exact.backbones import Backbone, load_backbone
from clients.exact.cache import cache_file
from clients.protocol.data_settings import FinetuneSettings
from fugas_app.audit.findings import finding
from fugas_app.cli.export import export
from fugas_app.settings.loading import build_settings
from fugas_app.store.export import split_statement
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.site_sums import SiteSums
from tests.exact_sites import (
    EXACT,
    ExactSites,
    codes,
    fresh_export,
    manual_code,
    messy_rows,
    verdict,
)
from tests.sites import LEAN
from tests.support import current_model, run
from tests.tiny_image_models import picture, saved, write_pictures
from tests.tiny_transformers import save, sentences

pytestmark = pytest.mark.slow


def cached(file):
    with closing(sqlite3.connect(file)) as base:
        return {vector for (vector,) in base.execute("SELECT vector FROM vectors")}


def run_manual(page, *blocks):
    names = {}
    for containing in blocks:
        exec(manual_code(page, containing), names)
    return names


def test_text_is_exact_and_the_cache_forgets_with_its_site(tmp_path, monkeypatch):
    def rows(seed):
        pairs = dict(zip(*sentences(30, seed), strict=True)).items()
        return [
            {"id": f"t{n}", "text": text, "label": name} for n, (text, name) in enumerate(pairs)
        ]

    model = save(tmp_path / "bert", "bert")
    settings = {"model": model, "data.text-column": "text"}
    sites = ExactSites(tmp_path / "sites", {"a": rows(1), "b": rows(2), "c": rows(3)}, settings)
    sites.train()
    cache = cache_file(f"hf:{model}", "a")
    before = cached(cache)
    assert cache.stat().st_mode & 0o077 == 0
    with mock.patch.object(
        Backbone, "vectors", autospec=True, side_effect=Backbone.vectors
    ) as calls:
        doubted = sites.forget({"a": ["t0", "t1", "t2"]})
    assert {text for call in calls.call_args_list for text in call.args[1]} == {"a"}, "only a trial"
    assert (doubted["verdict"], "starting-point" in codes(doubted)) == ("inconclusive", True)
    assert len(gone := before - cached(cache)) == 3
    assert not any(vector in cache.read_bytes() for vector in gone)

    vouched = sites.forget(clients=["c"], changes={"public-weights": True})
    assert (vouched["verdict"], "pretrained" in codes(vouched)) == ("exact", True)
    monkeypatch.setenv("FUGAS_CACHE", str(tmp_path / "fresh-cache"))
    left = {"a": rows(1)[:2:-1], "b": rows(2)}
    assert sites.digest() == fresh_export(tmp_path / "fresh", left, settings)
    monkeypatch.chdir(sites.folder)
    plain = run_manual("exact.md", "def from_features", "feature-extraction")["chances"]
    (ours,) = predict_exact("head.safetensors", ["my card is late"])
    assert list(ours.values()) == pytest.approx(plain, abs=1e-4)
    with pytest.raises(InputError, match="is for texts or pictures"):
        fresh_export(tmp_path / "table", {"a": messy_rows(1)}, {"model": model})


@pytest.mark.parametrize("family", ["timm", "vit"])
def test_pictures_are_exact_and_the_export_predicts(tmp_path, monkeypatch, family):
    values = EXACT | {"model": saved(tmp_path / "model", family), "public-weights": True}
    values |= {"data.image-size": 24}
    shares = {"a": range(24), "b": range(24, 48), "c": range(48, 60)}
    left = {"a": [n for n in shares["a"] if n != 3], "b": shares["b"]}
    for name, sites in (("left", left), ("all", shares)):
        monkeypatch.setenv("FUGAS_CACHE", str(tmp_path / f"{name}-cache"))
        for client, numbers in sites.items():
            write_pictures(tmp_path / name / client, numbers)
        fugas_app.train(None, values | {"data.path": tmp_path / name}, tmp_path / f"{name}-run")
    (tmp_path / "list.txt").write_text("red/3.png")
    assert (leavers := cache_file(values["model"], "c")).exists()
    receipt = fugas_app.forget(
        out := tmp_path / "all-run", "c", samples={"a": tmp_path / "list.txt"}
    )
    assert verdict(receipt)[0] == "exact"
    assert not leavers.exists()
    export(out, file := tmp_path / "head.safetensors")
    assert split_statement(file)[0] == split_statement(current_model(tmp_path / "left-run"))[0]
    answers = predict_exact(file, map(picture, (99, 100, 101)))
    assert [max(chances, key=chances.get) for chances in answers] == ["red", "green", "blue"]
    if family == "timm":
        monkeypatch.chdir(tmp_path)
        picture(99).save("cat.png")
        code = manual_code("exact.md", "timm.create_model").replace(
            '"timm:"),', '"timm:").replace("/", "local-dir:/", 1),'
        )
        exec(code, names := run_manual("exact.md", "def from_features"))
        assert names["chances"] == pytest.approx(list(answers[0].values()), abs=0.01)


def test_a_backbone_from_the_hub_is_named_and_casts_no_doubt(tmp_path):
    rows = [{"text": text, "label": name} for text, name in zip(*sentences(20), strict=True)]
    settings = {"model": save(tmp_path / "bert", "bert"), "data.text-column": "text"}
    sites = ExactSites(tmp_path, {"a": rows[:10], "b": rows[10:]}, settings)
    sites.train()
    manifest = load_manifest(sites.out)  # A client's leaving loads no model.
    manifest.settings = manifest.settings.model_copy(update={"model": "hf:maker/bert"})
    manifest.save(sites.out)
    receipt = sites.forget(clients=["b"])
    weights = SiteSums.of(sites.out, load_manifest(sites.out)).facts()["a"].space.backbone
    revision = f"sha256:{weights['weights-sha256']}"
    assert receipt["verdict"] == "exact"
    assert receipt["findings"][0] == finding("base-model", name="maker/bert", revision=revision)


def test_sites_with_other_weights_are_refused(tmp_path):
    texts, labels = sentences(20)
    rows = [{"text": text, "label": name} for text, name in zip(texts, labels, strict=True)]
    settings = {"model": save(tmp_path / "bert", "bert"), "data.text-column": "text"}
    sites = ExactSites(tmp_path, {"a": rows}, settings)
    sites.train()
    save(tmp_path / "bert", "roberta")
    sites.write("b", rows[::-1])
    sites.away = {"a"}
    with pytest.raises(InputError, match="different files for the pretrained model"):
        sites.train()
    with pytest.raises(InputError, match="other weights"):
        predict_exact(sites.export(), ["cat"])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("timm", {"finetune.image-size": 16}),
        ("resnet", {"finetune.mode": "head", "finetune.image-size": 16}),
        ("vit", {"finetune.mode": "lora"}),
    ],
)
def test_a_fine_tuned_export_loads_with_its_own_library(tmp_path, monkeypatch, family, changes):
    model = saved(tmp_path / "model", family)
    for client, numbers in {"a": range(18), "b": range(18, 36)}.items():
        write_pictures(tmp_path / "sites" / client, numbers)
    values = LEAN | {"model": model, "data.path": str(tmp_path / "sites"), "data.image-size": 24}
    values |= {"clients": 2, "train.rate": 0.1, **changes}
    run("train", tmp_path / "run", values)
    export(tmp_path / "run", file := tmp_path / "birds.safetensors")
    finetune = {key.partition(".")[2]: value for key, value in changes.items()}
    ours = build_model(model, (3, 24, 24), 3, finetune).eval()
    before = {name: value.clone() for name, value in ours.state_dict().items()}
    ours.load_state_dict(trained := load_file(file))
    moved = [name for name, value in before.items() if not torch.equal(value, trained[name])]
    if family != "timm":
        assert all("classifier" in name or "lora" in name for name in moved)
    assert any(("lora_B" if family == "vit" else "weight") in name for name in moved)

    monkeypatch.chdir(tmp_path)
    picture(99).save("cat.png")
    pixels = torch.tensor(np.array(picture(99))).permute(2, 0, 1)[None] / 255
    expected = ours((pixels - 0.5) / 0.25).softmax(dim=1)[0].tolist()
    if family == "timm":
        names = run_manual("data.md", "local-dir")
        found = names["logits"].softmax(dim=1)[0].tolist()
        assert names["label"] == ["blue", "green", "red"][np.argmax(expected)]
    else:
        answers = run_manual("data.md", "pipeline")["answers"]
        found = [answer["score"] for answer in sorted(answers, key=lambda answer: answer["label"])]
    assert found == pytest.approx(expected, abs=0.005)


def test_image_models_get_their_own_defaults_and_clear_refusals(tmp_path):
    settings = build_settings(None, {"model": "timm:resnet18"})
    assert (settings.data.image_size, settings.finetune.mode) == (256, "full")
    assert build_settings("text", {}).finetune.mode == "lora"
    with pytest.raises(InputError, match="no linear layer for LoRA"):
        build_model(saved(tmp_path / "timm", "timm"), (3, 8, 8), 2, {"mode": "lora"})
    with pytest.raises(InputError, match=r"Unset finetune\.image-size"):
        load_backbone(saved(tmp_path / "vit", "vit"), False, FinetuneSettings(image_size=16), "cpu")
