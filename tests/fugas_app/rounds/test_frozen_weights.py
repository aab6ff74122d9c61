"""Tests that frozen and tied weights are not sent each round, and that public weights are kept."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from clients.common.errors import InputError
from fugas_app.cli import export
from fugas_app.cli.purge import purge_folder
from fugas_app.store.export import split_statement
from fugas_app.store.phase import PhaseFolder
from tests import user_models
from tests.support import current_model, forget, receipt, run
from tests.user_model_runs import settings_for


@pytest.mark.parametrize("model", ["frozen_body", "tied"])
@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.slow
def test_only_what_can_change_travels_and_the_export_is_whole(tmp_path, model, weights):
    own, out = getattr(user_models, model)(3), tmp_path / "run"
    save_file(
        {f"module.{k}": v.clone() for k, v in own.state_dict().items()}, tmp_path / "w.safetensors"
    )
    run(
        "train",
        out,
        settings_for(model) | ({"weights": str(tmp_path / "w.safetensors")} if weights else {}),
    )
    trainable = sum(4 * p.numel() for p in own.parameters() if p.requires_grad)
    assert trainable < PhaseFolder(out / "training-1").rows()[0]["bytes_sent"] / 6 < trainable + 700
    first = own[0].weight.clone()
    forget(out, clients=["0"])
    export.export(out, file := tmp_path / "model.safetensors")
    own.load_state_dict(load_file(file))
    inputs, labels = user_models.points().tensors
    assert (own(inputs).argmax(1) == labels).float().mean() > 0.9
    assert torch.equal(own[0].weight, first) == (weights and model == "frozen_body")
    assert receipt(out, 1)["export-sha256"] == split_statement(file)[0]


def test_a_site_with_other_frozen_weights_is_refused(tmp_path, monkeypatch):
    run("train", tmp_path, settings_for("frozen_body"))
    build = user_models.frozen_body
    monkeypatch.setattr(
        user_models, "frozen_body", lambda num_classes: [torch.rand(1), build(num_classes)][1]
    )
    with pytest.raises(RuntimeError, match="frozen weights here are not the run's"):
        forget(tmp_path, clients=["0"])


def test_a_site_whose_processor_rounds_its_frozen_weights_otherwise_takes_part(
    tmp_path, monkeypatch
):
    run("train", tmp_path, settings_for("frozen_body"))
    build = user_models.frozen_body

    def rounded_otherwise(num_classes):
        model = build(num_classes)
        model[0].weight.copy_(model[0].weight.nextafter(torch.ones(())))
        return model

    monkeypatch.setattr(user_models, "frozen_body", rounded_otherwise)
    forget(tmp_path, clients=["0"])
    assert receipt(tmp_path, 1)["status"] == "done"


@pytest.mark.slow
def test_public_weights_are_kept_as_if_the_models_function_had_them(tmp_path):
    run("train", tmp_path / "drawn", settings_for())
    loaded = settings_for() | {"weights": str(tmp_path / "drawn/initial.safetensors")}
    for name, public in (("public", True), ("private", False)):
        run("train", tmp_path / name, loaded | {"public-weights": public})
    ends, kept = [], []
    for name in ("drawn", "public", "private"):
        forget(tmp_path / name, clients=["0"], method="federaser")
        ends.append(current_model(tmp_path / name).read_bytes())
        purge_folder(tmp_path / name, lambda: True)
        kept.append((tmp_path / name / "initial.safetensors").exists())
    assert (ends[0], kept) == (ends[1], [True, True, False])


def test_after_a_purge_a_rebuild_takes_only_the_weights_that_the_run_began_from(tmp_path):
    save_file(user_models.plain(3).state_dict(), file := tmp_path / "w.safetensors")
    run("train", out := tmp_path / "run", settings_for() | {"weights": str(file)})
    forget(out, clients=["0"])
    purge_folder(out, lambda: True)
    save_file({name: 2 * value for name, value in load_file(file).items()}, file)
    with pytest.raises(InputError, match="no longer holds them"):
        forget(out, {"public-weights": True}, method="retrain")
