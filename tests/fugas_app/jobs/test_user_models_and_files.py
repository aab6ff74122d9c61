"""Tests that each kind of model or file that users bring works, or is refused with its cause."""

import numpy as np
import pytest
import torch
from PIL import Image

import fugas_app
from clients import UnlearningClient
from clients.common.errors import InputError
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_site
from clients.protocol.data_settings import DataSettings
from fugas_app.store.manifest_file import load_manifest
from tests import user_models
from tests.grids import DeployedGrid
from tests.support import compare, run, snapshot
from tests.user_model_runs import settings_for, trained_accuracy


@pytest.mark.parametrize(
    ("model", "data"),
    [
        *(("plain", d) for d in ("records", "one_hot", "list_of_two", "two_loaders")),
        *(("plain", d) for d in ("stale_targets", "classes_by_site")),
        *((m, "points") for m in ("gives_dict", "gives_tuple_in_training", "bfloat_buffer")),
        *((m, "points") for m in ("extra_state", "tied", "pruned", "weight_normed", "frozen_body")),
        ("one_logit", "two_kinds"),
        *(("Reader", d) for d in ("words", "words_of_any_length", "words_by_name")),
        *(("Attender", d) for d in ("words", "words_by_name", "words_mask_label")),
        ("attender_padded_with_15", "words_padded_with_15"),
    ],
)
@pytest.mark.slow
def test_it_learns_and_every_kind_of_method_runs(tmp_path, model, data):
    rows = compare(tmp_path, settings_for(model, data) | {"methods": "fugas,not,fugas-undo"})
    assert rows["original", "original"]["accuracy"] > 0.9
    assert [row["status"] for row in rows.values()] == ["finished"] * 4


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("random_unsaved_buffer", "points", "not in its state dict"),
        ("scripted", "points", "TorchScript"),
        ("half", "points", "float32 parameters"),
        ("squeezing", "points", r"squeeze\(\)"),
        ("one_logit", "points", "must return 3 logits"),
        ("Reader", "points", "cannot take samples of the shape"),
        ("plain", "index_before_label", "an index and no label"),
        ("plain", "unseedable", "other samples each time"),
        ("auto", "words_of_any_length", "differ in length"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, model, data, message):
    with pytest.raises(InputError, match=message):
        fugas_app.train(None, settings_for(model, data), tmp_path / "simulated")
    nodes = [{"client-id": c, "data": f"tests.user_models:{data}"} for c in "abc"]
    with pytest.raises(InputError, match=message):
        run("train", tmp_path / "deployed", settings_for(model, data), grid := DeployedGrid(nodes))
    assert not snapshot(tmp_path)
    assert "train" not in [kind for _, kind in grid.sent]


def test_an_unseeded_split_is_the_same_in_every_process():
    splits = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        splits.append(
            open_site("tests.user_models:list_of_two", "0", DataSettings()).train.contents()
        )
    assert splits[0] == splits[1]


def test_a_run_that_knows_its_classes_by_number_goes_on_with_a_set_that_names_them():
    site = open_site("tests.user_models:classes_by_site", "1", DataSettings())
    assert site.train.classes == ("blue", "green", "red")
    assert site.with_classes("210").train.labels.tolist() == (2 - site.train.labels).tolist()


@pytest.mark.slow
def test_googlenets_side_outputs_are_passed_over(tmp_path):
    from torchvision.models import GoogLeNet

    model = GoogLeNet(3, init_weights=False)
    client = UnlearningClient("c", model, user_models.pictures())
    before = client.get_parameters({})
    assert not np.array_equal(client.fit(before, {})[0][0], before[0])
    assert isinstance(model.train()(torch.zeros(2, 3, 32, 32)), tuple)


def test_token_ids_and_series_in_an_archive_reach_the_model_as_they_were_saved(tmp_path):
    ids, labels = (tensor.numpy() for tensor in user_models.words().tensors)
    np.savez(tmp_path / "ids.npz", x_train=ids, y_train=labels)
    series = np.eye(16, dtype=np.float32)[ids] + np.random.default_rng(0).normal(
        0, 0.1, (180, 6, 16)
    )
    np.savez(tmp_path / "series.npz", train_images=series, train_labels=np.eye(3)[labels])
    for model, name in (("Reader", "ids"), ("series_reader", "series")):
        assert (
            trained_accuracy(tmp_path / name, settings_for(model, tmp_path / f"{name}.npz"))[0]
            > 0.9
        )


def test_probabilities_and_unscaled_pixels_are_warned_of(tmp_path):
    assert (
        "return probabilities"
        in trained_accuracy(tmp_path / "run", settings_for("with_softmax"))[1][0]
    )
    pixels = np.random.default_rng(0).integers(0, 256, (20, 4, 4)).astype(np.float32)
    np.savez(tmp_path / "pixels.npz", x=pixels, y=np.arange(20) % 2)
    assert (
        "0 to 255, which reach the model unscaled"
        in open_site(str(tmp_path / "pixels.npz"), "c", DataSettings()).cautions[0]
    )


@pytest.mark.parametrize(
    "parts",
    [("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test"), ("train", "val")],
)
def test_a_training_and_a_test_folder_are_found_by_their_usual_names(tmp_path, parts):
    for part, count in zip(parts, (3, 1), strict=True):
        for number in range(2 * count):
            (folder := tmp_path / part / "xy"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), number).save(folder / f"{number}.png")
    site = open_site(str(tmp_path), "c", DataSettings())
    assert not site_entries(DataSettings(path=str(tmp_path)))
    assert (site.train.counts(), site.test.counts()) == ({"x": 3, "y": 3}, {"x": 1, "y": 1})


def test_a_comparison_that_began_with_numbered_classes_goes_on_with_them(tmp_path, monkeypatch):
    values = settings_for(data="classes_by_site") | {"methods": "continue", "train.rounds": 1}
    with monkeypatch.context() as patch:
        patch.setattr("clients.data.readers.torch_datasets._class_names", lambda dataset: ())
        compare(tmp_path, values)
    for record in (manifest := load_manifest(tmp_path)).seeds:
        record.digests = {}
    manifest.save(tmp_path)
    assert ("fugas", "unlearned") in compare(tmp_path, values | {"methods": "fugas"})
