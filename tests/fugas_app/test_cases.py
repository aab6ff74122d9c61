"""Models and files as users bring them: each works, or is refused with its true cause."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import fugas_app
from clients import UnlearningClient, build_model, prepare_rows
from clients.common.errors import InputError
from clients.data.folders import site_entries
from clients.data.sources import open_site
from clients.protocol.setup import DataSettings
from fugas_app.cli import exporting
from fugas_app.cli.purging import purge_folder
from fugas_app.store.files import sha256_of
from fugas_app.store.manifest import load_manifest
from fugas_app.store.phase import PhaseFolder
from tests import cases
from tests.grids import DeployedGrid
from tests.sites import write_rows
from tests.support import Recorder, compare, current_model, forget, receipt, run, snapshot

LEAN = {"clients": 3, "train.rounds": 5, "train.optimizer": "adamw", "train.rate": 0.03}
LEAN |= {"train.batch-size": 16, "unlearn.rounds": 1, "recover.rounds": 0}
LEAN |= {"audit.relapse-rounds": 0, "audit.max-accuracy-drop": 1, "backdoor.plant": False}


def of(model="plain", data="points"):
    source = {"data.path": str(data)} if "/" in str(data) else {"data.name": f"tests.cases:{data}"}
    return LEAN | source | {"model": model if model == "auto" else f"tests.cases:{model}"}


def trained_accuracy(out, values):
    run("train", out, values, reporter=(reporter := Recorder()))
    return PhaseFolder(out / "training-1").rows()[-1]["accuracy"], reporter.warnings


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
def test_it_learns_and_every_kind_of_method_runs(tmp_path, model, data):
    rows = compare(tmp_path, of(model, data) | {"methods": "fugas,fugas-auto,fugas-undo"})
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
        fugas_app.train(None, of(model, data), tmp_path / "simulated")
    nodes = [{"client-id": c, "data": f"tests.cases:{data}"} for c in "abc"]
    with pytest.raises(InputError, match=message):
        run("train", tmp_path / "deployed", of(model, data), grid := DeployedGrid(nodes))
    assert not snapshot(tmp_path)
    assert "train" not in [kind for _, kind in grid.sent]


def test_an_unseeded_split_is_the_same_in_every_process():
    splits = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        splits.append(open_site("tests.cases:list_of_two", "0", DataSettings()).train.contents())
    assert splits[0] == splits[1]


def test_a_run_that_knows_its_classes_by_number_goes_on_with_a_set_that_names_them():
    site = open_site("tests.cases:classes_by_site", "1", DataSettings())
    assert site.train.classes == ("blue", "green", "red")
    assert site.with_classes("210").train.labels.tolist() == (2 - site.train.labels).tolist()


def test_a_pruned_layer_is_rewound_as_a_plain_one_and_a_skipped_one_is_named(tmp_path):
    for model in ("plain", "pruned", "weight_normed"):
        run("train", tmp_path / model, of(model))
        forget(tmp_path / model, clients=["0"], method="fugas-auto")
    plain, pruned = (load_file(current_model(tmp_path / name)) for name in ("plain", "pruned"))
    torch.testing.assert_close(pruned["0.weight_orig"], plain["0.weight"], atol=1e-3, rtol=0)
    assert not receipt(tmp_path / "pruned", 1)["account"]
    assert '"0.weight_v"' in receipt(tmp_path / "weight_normed", 1)["account"][0]


@pytest.mark.parametrize("model", ["frozen_body", "tied"])
@pytest.mark.parametrize("weights", [False, True])
def test_only_what_can_change_travels_and_the_export_is_whole(tmp_path, model, weights):
    own, out = getattr(cases, model)(3), tmp_path / "run"
    save_file(
        {f"module.{k}": v.clone() for k, v in own.state_dict().items()}, tmp_path / "w.safetensors"
    )
    run("train", out, of(model) | ({"weights": str(tmp_path / "w.safetensors")} if weights else {}))
    trainable = sum(4 * p.numel() for p in own.parameters() if p.requires_grad)
    assert trainable < PhaseFolder(out / "training-1").rows()[0]["bytes_sent"] / 6 < trainable + 700
    first = own[0].weight.clone()
    forget(out, clients=["0"])
    exporting.export(out, file := tmp_path / "model.safetensors")
    own.load_state_dict(load_file(file))
    inputs, labels = cases.points().tensors
    assert (own(inputs).argmax(1) == labels).float().mean() > 0.9
    assert torch.equal(own[0].weight, first) == (weights and model == "frozen_body")
    assert receipt(out, 1)["export-sha256"] == sha256_of(file)


def test_a_site_with_other_frozen_weights_is_refused(tmp_path, monkeypatch):
    run("train", tmp_path, of("frozen_body"))
    build = cases.frozen_body
    monkeypatch.setattr(
        cases, "frozen_body", lambda num_classes: [torch.rand(1), build(num_classes)][1]
    )
    with pytest.raises(RuntimeError, match="frozen weights here are not the run's"):
        forget(tmp_path, clients=["0"])


def test_public_weights_are_kept_as_if_the_models_function_had_them(tmp_path):
    run("train", tmp_path / "drawn", of())
    loaded = of() | {"weights": str(tmp_path / "drawn/initial.safetensors")}
    for name, public in (("public", True), ("private", False)):
        run("train", tmp_path / name, loaded | {"public-weights": public})
    ends = []
    for name in ("drawn", "public", "private"):
        forget(tmp_path / name, clients=["0"], method="fugas-auto")
        ends.append(current_model(tmp_path / name).read_bytes())
    assert ends[0] == ends[1] != ends[2]


def test_googlenets_side_outputs_are_passed_over(tmp_path):
    from torchvision.models import GoogLeNet

    model = GoogLeNet(3, init_weights=False)
    client = UnlearningClient("c", model, cases.pictures())
    before = client.get_parameters({})
    assert not np.array_equal(client.fit(before, {})[0][0], before[0])
    assert isinstance(model.train()(torch.zeros(2, 3, 32, 32)), tuple)


def test_token_ids_and_series_in_an_archive_reach_the_model_as_they_were_saved(tmp_path):
    ids, labels = (tensor.numpy() for tensor in cases.words().tensors)
    np.savez(tmp_path / "ids.npz", x_train=ids, y_train=labels)
    series = np.eye(16, dtype=np.float32)[ids] + np.random.default_rng(0).normal(
        0, 0.1, (180, 6, 16)
    )
    np.savez(tmp_path / "series.npz", train_images=series, train_labels=np.eye(3)[labels])
    for model, name in (("Reader", "ids"), ("series_reader", "series")):
        assert trained_accuracy(tmp_path / name, of(model, tmp_path / f"{name}.npz"))[0] > 0.9


def test_probabilities_and_unscaled_pixels_are_warned_of(tmp_path):
    assert "return probabilities" in trained_accuracy(tmp_path / "run", of("with_softmax"))[1][0]
    pixels = np.random.default_rng(0).integers(0, 256, (20, 4, 4)).astype(np.float32)
    np.savez(tmp_path / "pixels.npz", x=pixels, y=np.arange(20) % 2)
    assert (
        "divide them by 255"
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


def test_a_test_table_without_labels_is_passed_over_and_one_with_dotted_labels_refused(tmp_path):
    write_rows(tmp_path / "train.csv", [{"x": n, "label": "ab"[n % 2]} for n in range(40)])
    write_rows(tmp_path / "test.csv", [{"x": 1}])
    site = open_site(str(tmp_path), "c", DataSettings())
    assert (site.holds_out, site.cautions) == (
        True,
        ("test.csv has no labels, so it is not used.",),
    )
    write_rows(tmp_path / "test.csv", [{"x": 1, "label": "a."}])
    with pytest.raises(InputError, match=r'is the label "a\." the class "a"'):
        open_site(str(tmp_path), "c", DataSettings())


def patients(seed, **changes):
    """A patient is ill if the ward is "north wing", or if the dose is missing."""
    rng = np.random.default_rng(seed)
    rows = [
        {"id": f"p{n}", "ward": rng.choice(["north wing", "south wing", "east wing"])}
        | {"dose": rng.choice(["?", "120", "80.5", "95"]), "smoker": rng.choice(["yes", "no"])}
        | {"seen": f"2024-0{1 + n % 9}-15"}
        for n in range(150)
    ]
    ill = (row["ward"] == "north wing" or row["dose"] == "?" for row in rows)
    return [row | {"label": int(label)} | changes for row, label in zip(rows, ill, strict=True)]


def test_untidy_tables_train_forget_and_export_and_no_category_reaches_the_server(tmp_path):
    sites, out, said = tmp_path / "sites", tmp_path / "run", []
    write_rows(sites / "a.csv", [*patients(0), patients(0, ward="Dr Rare's room", id="q")[0]])
    write_rows(sites / "b.csv", patients(1, smoker=""))
    write_rows(sites / "c.csv", patients(2, smoker="0"))
    (sites / "list.txt").write_text("q\np1")

    def grid():
        def listen(config, message, reply):
            said.append(str([dict(record) for record in reply.content.config_records.values()]))
            return reply

        return DeployedGrid(
            [{"client-id": c, "data": str(sites / f"{c}.csv")} for c in "abc"], meddle=listen
        )

    run("train", out, LEAN | {"train.rate": 0.01}, grid())
    forget(out, lists={"a": "list.txt"}, grid=grid())
    exporting.export(out, file := tmp_path / "model.safetensors")
    everything = "".join(said).encode() + b"".join(snapshot(out).values())
    assert b"wing" not in everything
    assert b"Rare" not in everything
    new = patients(3)
    inputs = torch.from_numpy(
        prepare_rows(file, [row | {"ward": row["ward"].title()} for row in new])
    )
    model = build_model("mlp", inputs.shape[1:], 2)
    model.load_state_dict(load_file(file))
    assert np.mean(model(inputs).argmax(1).numpy() == [row["label"] for row in new]) > 0.97
    assert [f.kind for f in load_manifest(out).form.features] == [
        "number",
        "date",
        "number",
        "category",
    ]


@pytest.mark.parametrize("column", ["RecordId", "Unnamed: 0", "patient_id"])
def test_a_column_of_ids_is_warned_of_or_names_the_rows(tmp_path, column):
    write_rows(
        file := tmp_path / "a.csv", [{column: n, "x": n % 2, "label": n % 2} for n in range(60)]
    )
    assert "looks like an id" in trained_accuracy(tmp_path / "run", of("auto", file))[1][0]
    site = open_site(str(file), "c", DataSettings(id_column=column))
    assert (site.columns, site.train.has_ids, site.cautions) == (("x",), True, ())


def test_a_column_to_ignore_must_exist_at_some_site_and_kinds_must_agree(tmp_path):
    write_rows(tmp_path / "sites/a.csv", patients(0, remark="none"))
    write_rows(tmp_path / "sites/b.csv", patients(1))
    values = of("auto", tmp_path / "sites") | {"clients": 2, "train.rounds": 1}
    run("train", tmp_path / "one", values | {"data.ignore-columns": "remark"})
    with pytest.raises(
        InputError, match=r'no site has a column "smokr" to ignore\. Did you mean "smoker"'
    ):
        run("train", tmp_path / "two", values | {"data.ignore-columns": "remark,smokr"})
    write_rows(tmp_path / "sites/b.csv", patients(1, ward="3"))
    with pytest.raises(InputError, match='"ward" is a category in client "a" and a number in'):
        run("train", tmp_path / "three", values | {"data.ignore-columns": "remark"})


def test_a_comparison_that_began_with_numbered_classes_goes_on_with_them(tmp_path, monkeypatch):
    values = of(data="classes_by_site") | {"methods": "continue", "train.rounds": 1}
    with monkeypatch.context() as patch:
        patch.setattr("clients.data.datasets._class_names", lambda dataset: ())
        compare(tmp_path, values)
    for record in (manifest := load_manifest(tmp_path)).seeds:
        record.digests = {}
    manifest.save(tmp_path)
    assert ("fugas", "unlearned") in compare(tmp_path, values | {"methods": "fugas"})


def test_a_new_rows_numbers_are_never_read_in_the_files_decimal_style(tmp_path):
    write_rows(file := tmp_path / "a.csv", [{"x": f"{n},5", "label": n % 2} for n in range(40)])
    run("train", tmp_path / "run", of("auto", file) | {"data.decimal": "comma", "train.rounds": 1})
    rows = [{"x": 1.234}, {"x": "1.220"}, {"x": 1.5}]
    assert prepare_rows(current_model(tmp_path / "run"), rows).ravel() == pytest.approx(
        [1.234, 1220, 1.5]
    )


def test_a_sites_broken_table_leaves_no_cell_in_the_folder_and_a_late_site_is_read_as_agreed(
    tmp_path,
):
    sites, out = tmp_path / "sites", tmp_path / "run"
    for seed, site in enumerate("abcd"):
        write_rows(sites / f"{site}.csv", patients(seed))
    values = of("auto", sites) | {"clients": 4, "train.rounds": 1}
    run("train", out, values)
    write_rows(sites / "a.csv", [*patients(0), patients(0, dose="Jane b.1961")[0]])
    (sites / "b.csv").write_text("Jane,HIV\n")
    write_rows(sites / "e.csv", patients(5, ward="3"))
    run("train", out, values | {"clients": 5, "train.rounds": 2})
    assert PhaseFolder(out / "training-2").rows()[0]["missing"].keys() == {"a", "b"}
    assert not any(b"Jane" in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_after_a_purge_a_rebuild_takes_only_the_weights_that_the_run_began_from(tmp_path):
    save_file(cases.plain(3).state_dict(), file := tmp_path / "w.safetensors")
    run("train", out := tmp_path / "run", of() | {"weights": str(file)})
    forget(out, clients=["0"])
    purge_folder(out, lambda: True)
    save_file({name: 2 * value for name, value in load_file(file).items()}, file)
    with pytest.raises(InputError, match="no longer holds them"):
        forget(out, method="retrain")
