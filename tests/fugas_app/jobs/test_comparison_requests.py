"""Tests comparisons with every kind of request, and reusing another comparison's pretraining."""

import csv
import json

import numpy as np
import pytest
from safetensors.torch import load_file

from clients import build_model
from clients.common.errors import InputError
from clients.data.readers.sources import open_partition
from clients.protocol.data_settings import DataSettings
from fugas_app.cli import export
from fugas_app.report.results import lines_of, read_results, summary_table
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder, SeedFolder
from fugas_app.store.tensors import read_arrays
from tests.sites import Sites, watching
from tests.support import (
    NARROW,
    NO_CURVES,
    TINY,
    Recorder,
    blobs,
    command,
    compare,
    models_in,
    run,
    snapshot,
    write_sites,
    write_table,
)

PLAIN = TINY | NO_CURVES | {"backdoor.plant": False, "methods": "retrain,fugas-undo"}
PLAIN |= {"audit.relapse-rounds": 0}
DIGITS = PLAIN | NARROW


def on_sites(folder):
    write_sites(folder / "sites")
    values = {"data.path": str(folder / "sites"), "clients": 4, "train.rounds": 10}
    return PLAIN | values | {"train.rate": 0.2, "data.holdout": 0.35, "recover.rounds": 0}


@pytest.mark.slow
def test_a_class_request_has_its_known_answer(tmp_path):
    values = on_sites(tmp_path) | {"forget-classes": "a"}
    rows = compare(tmp_path / "run", values | {"methods": "retrain,tests.own_code:Untouched"})
    assert rows["original", "original"]["request"] == "class a"
    for key in (("original", "original"), ("tests.own_code:Untouched", "unlearned")):
        assert (rows[key]["f_acc"] > 0.95, rows[key]["verdict"]) == (True, "not-forgotten")
    retrain = rows["retrain", "unlearned"]
    assert (retrain["f_acc"], retrain["r_acc"] > 0.95, retrain["verdict"]) == (
        0,
        True,
        "class-removed",
    )


@pytest.mark.slow
def test_a_sample_request_has_its_known_answer(tmp_path):
    """Labels that are drawn at random can only be learnt by heart."""
    rng = np.random.default_rng(0)
    for site in ("one", "two"):
        write_table(
            tmp_path / f"sites/{site}.csv",
            rng.normal(size=(400, 40)),
            rng.choice(list("abcd"), 400),
        )
    values = PLAIN | {"data.path": str(tmp_path / "sites"), "clients": 2, "data.holdout": 0.5}
    values |= {"train.rounds": 12, "train.epochs": 5, "train.rate": 0.3, "recover.rounds": 0}
    values |= {"audit.max-accuracy-drop": 1, "methods": "retrain,tests.own_code:Untouched"}
    rows = compare(tmp_path / "run", values | {"forget-samples": "one=60%"})
    own = load_manifest(tmp_path / "run").seeds[0].profiles[0]
    assert own.count("forget") == round(0.6 * own.count("all"))
    same, retrain = rows["tests.own_code:Untouched", "unlearned"], rows["retrain", "unlearned"]
    assert (same["forget_accuracy"] > 0.9, same["verdict"]) == (True, "not-forgotten")
    assert (retrain["forget_accuracy"], retrain["verdict"]) == (
        pytest.approx(0.25, abs=0.12),
        "forgotten",
    )


@pytest.mark.slow
def test_a_share_and_a_random_client_are_drawn_per_seed(tmp_path):
    Sites.of_tables(tmp_path / "sites")
    values = PLAIN | {"data.path": str(tmp_path / "sites"), "train.rate": 1e-4}
    values |= {"methods": "fugas", "recover.rounds": 0, "train.rounds": 1, "unlearn.rounds": 1}
    drawn = []
    for number, seed in enumerate((0, 1, 0)):
        drawn.append(set())
        with watching(lambda serials, _, task: task.part == "forget" and drawn[-1].update(serials)):
            compare(tmp_path / str(number), values | {"forget-samples": "north=30%", "seeds": seed})
    assert drawn[0] == drawn[2] != drawn[1]
    assert max(drawn[0]) < 100
    rows = compare(tmp_path / "random", values | {"forget": "random", "seeds": "0,1,2,3"})
    assert len({row["request"] for row in rows}) > 1


@pytest.mark.slow
def test_each_client_in_turn_gives_what_single_runs_give_from_one_pretraining(tmp_path):
    reporter = Recorder()
    run("compare", tmp_path / "each", DIGITS | {"forget": "each"}, reporter=reporter)
    assert sum(", train " in text for text in reporter.progress) == 3
    rows, single = (
        read_results(tmp_path / "each"),
        compare(tmp_path / "two", DIGITS | {"forget": "2"}),
    )
    assert [len(line.rows) for line in lines_of(rows)] == [3] * 5
    for row in (row for row in rows if row["request"] == "client 2"):
        for column in ("accuracy", "js_to_retrain", "mia_auc", "verdict"):
            assert row.get(column) == single[row["method"], row["stage"]].get(column)


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_sequence_has_a_row_and_a_retrain_for_each_request(tmp_path):
    values = on_sites(tmp_path) | {"forget": "north", "then": "class:e,samples:west=20%"}
    run("compare", tmp_path / "run", values, report=True)
    rows = read_results(tmp_path / "run")
    titles = [row[0] for row in summary_table(lines_of(rows))[1::3]]
    assert titles == ["1: client north", "2: class e", "3: 20% of client west"]
    work = [row["samples_processed"] for row in rows if row["method"] == "retrain"]
    assert work[0] > work[1] > work[2]
    model = build_model("mlp", (6,), 5)
    for method in ("retrain", "fugas-undo"):
        file = tmp_path / f"{method}.safetensors"
        export.export(tmp_path / "run", file, export.ModelChoice(method, request=3))
        model.load_state_dict(load_file(file))
        inputs = [model[1].centre.new_tensor(blobs([name], 9)[0]) for name in "abcde"]
        known = [(model(x).argmax(1) == n).float().mean() > 0.5 for n, x in enumerate(inputs)]
        assert known == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("change", "retrains"),
    [
        ({"unlearn.rounds": 1, "recover.rounds": 1, "audit.samples": 50}, 0),
        ({"forget-classes": "3"}, 6),
    ],
)
@pytest.mark.slow
def test_a_borrowed_pretraining_gives_the_bits_and_rows_of_a_new_one(tmp_path, change, retrains):
    compare(tmp_path / "first", DIGITS)
    reporter = Recorder()
    lent = compare(
        tmp_path / "lent", DIGITS | change, reporter=reporter, reuse=str(tmp_path / "first")
    )
    assert not any(", train " in text for text in reporter.progress)
    assert sum("retrain: unlearn" in text for text in reporter.progress) == retrains
    fresh = compare(tmp_path / "fresh", DIGITS | change)
    assert models_in(tmp_path / "lent") == models_in(tmp_path / "fresh")
    for key, row in fresh.items():
        assert {c: v for c, v in row.items() if "seconds" not in c}.items() <= lent[key].items()


def test_a_pretraining_on_other_data_or_with_a_backdoor_is_not_borrowed(tmp_path):
    values = on_sites(tmp_path) | {"forget": "north", "methods": "continue", "train.rounds": 1}
    compare(tmp_path / "tables", values)
    compare(tmp_path / "poisoned", TINY | {"methods": "continue"})
    file = tmp_path / "sites/west.csv"
    file.write_text(file.read_text().replace(".1", ".2"))
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="trained on other data"):
        compare(tmp_path / "new", values, reuse=str(tmp_path / "tables"))
    with pytest.raises(InputError, match=r"set backdoor\.plant=false"):
        compare(tmp_path / "new", TINY | {"forget-classes": "1"}, reuse=str(tmp_path / "poisoned"))
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_any_method_takes_rounds_epochs_and_a_batch_size(tmp_path):
    sizes, out = set(), tmp_path / "run"
    with watching(lambda serials, _, task: sizes.add(task.batch_size)):
        labels = "continue@rounds=3@epochs=2@batch-size=7,retrain@epochs=2"
        rows = compare(out, on_sites(tmp_path) | {"methods": labels, "forget": "north"})
    paced, retrain = (rows[label, "unlearned"] for label in labels.split(","))
    kept = sum(profile.count("keep") for profile in load_manifest(out).seeds[0].profiles)
    assert (paced["samples_processed"], retrain["samples_processed"]) == (6 * kept, 20 * kept)
    assert sizes == {7, 32}


def test_shards_give_each_client_its_number_of_classes():
    data = DataSettings(split="shards", classes_per_client=3)
    sites = [open_partition(data, index, 7, seed=1) for index in range(7)]
    assert all(
        len(s.train.counts()) == 3 and s.train.counts().keys() == s.test.counts().keys()
        for s in sites
    )
    assert sorted(np.concatenate([site.train.rows for site in sites])) == list(range(1200))


@pytest.mark.slow
def test_a_joint_report_uses_display_names_and_says_where_runs_differ(tmp_path, capsys):
    compare(tmp_path / "a", DIGITS | {"names": "fugas-undo as <Ours>"})
    compare(tmp_path / "b", DIGITS | {"forget-classes": "1"}, reuse=str(tmp_path / "a"))
    # fugas-undo has no rows in "b", since every client holds the class.
    status, shown, _ = command(
        capsys, "report", tmp_path / "a", tmp_path / "b", "--name", "retrain as Gold"
    )
    assert (status, shown.count("<Ours>"), shown.count("Gold")) == (
        0,
        2,
        4,
    )
    page = (tmp_path / "a+b/report.html").read_text()
    assert "&lt;Ours&gt;" in page
    assert "forget-classes" in page.partition("Where the runs differ")[2].partition("</table>")[0]
    with (tmp_path / "a+b/results.csv").open() as file:
        assert [row["run"] for row in csv.DictReader(file)] == [*"aaaaabbb"]


@pytest.mark.slow
def test_the_landscape_is_added_on_request_and_has_the_models_loss_at_its_centre(tmp_path):
    values = on_sites(tmp_path) | {"forget": "north", "methods": "retrain"}
    compare(tmp_path / "run", values)
    compare(tmp_path / "run", values | {"audit.landscape": 5}, report=True)
    folder = SeedFolder(tmp_path / "run", 0)
    for phase in (folder.original, PhaseFolder(folder.method("retrain") / "unlearned")):
        surfaces, scores = read_arrays(phase.landscape)[0], phase.scores().arrays
        loss = -np.take_along_axis(scores["member_outputs"], scores["member_labels"][:, None], 1)
        assert surfaces["forget"][2, 2] == pytest.approx(loss.mean(), rel=1e-4)
        assert surfaces["keep"][2, 2] < surfaces["keep"].mean()
    assert (tmp_path / "run/figures/landscape.pdf").exists()


def test_a_pools_sample_names_can_be_listed_and_requested(tmp_path, capsys):
    run("train", tmp_path / "run", TINY)
    sample_list = ("inspect", tmp_path / "run", "--client", "1", "--names")
    names = command(capsys, *sample_list)[1].split()
    assert json.loads(command(capsys, *sample_list, "--json")[1])["names"] == names[1:]
    (tmp_path / "list.txt").write_text("\n".join(names[:31]))
    asked = ("forget", tmp_path / "run", f"--samples=1={tmp_path}/list.txt", "--dry-run")
    assert (len(names), "covers 30 training samples" in command(capsys, *asked)[1]) == (81, True)
