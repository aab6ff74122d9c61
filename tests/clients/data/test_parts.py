"""Tests which files are trained on and held out: shards, hidden labels and Hugging Face splits."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from clients.common.errors import InputError
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_site
from clients.protocol.data_settings import DataSettings

LEGACY = {"reader_version": 1}
TEXTS = {"text_column": "text"}


def write(folder, name, doses, label=None):
    """A table whose rows can be told by their doses."""
    labels = [dose % 2 for dose in doses] if label is None else label
    table = pd.DataFrame({"dose": list(doses), "label": labels})
    (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(file, index=False) if name.endswith(".csv") else table.to_parquet(file)


def opened(source, **settings):
    return open_site(str(source), "c", DataSettings(**settings))


def doses(samples):
    return samples.inputs()[:, 0].tolist()


def clients(folder, **settings):
    return list(site_entries(DataSettings(path=str(folder), **settings)))


@pytest.mark.parametrize(
    "names",
    [
        "train-00000-of-00001.parquet test-00000-of-00001.parquet",
        "train-0-of-2.parquet train-1-of-2.parquet validation-0-of-1.parquet",
        "data/train-0-of-2-a1f.parquet data/train-1-of-2-0b2.parquet data/test-0-of-1-c.parquet",
        "imdb-train_2.parquet imdb-train_10.parquet imdb-test.parquet",
        "train/0000.parquet train/0001.parquet test/0000.parquet",
        "train.parquet/part-0.snappy.parquet train.parquet/part-1.snappy.parquet test.parquet",
        "train_2019.csv test_2020.csv",
        "train-00000-of-00001.csv test-00000-of-00001.csv",
    ],
)
def test_shards_are_one_pool_with_a_test_part(tmp_path, monkeypatch, names):
    monkeypatch.setenv("FUGAS_SCRATCH", str(tmp_path))
    *shards, held_out = names.split()
    for name, own in zip(shards, np.split(np.arange(8), len(shards)), strict=True):
        write(tmp_path / "set", name, own)
    write(tmp_path / "set", held_out, [20, 21])
    site = opened(tmp_path / "set")
    assert not clients(tmp_path / "set")
    assert (doses(site.train), doses(site.test)) == (list(range(8)), [20, 21])
    assert len(set(site.train.sample_names())) == 8
    write(tmp_path / "set", shards[-1], [30, 31])
    assert doses(opened(tmp_path / "set").train)[-2:] == [30, 31]


def test_shards_keep_the_ids_that_pandas_saved_as_an_index(tmp_path):
    table = pd.DataFrame({"dose": range(4), "label": [0, 1] * 2}, pd.RangeIndex(7, 11, name="id"))
    for number, name in enumerate(("train-0-of-2.parquet", "train-1-of-2.parquet")):
        table.iloc[2 * number :][:2].to_parquet(tmp_path / name)
    table.to_parquet(tmp_path / "test-0-of-1.parquet")
    assert opened(tmp_path).train.sample_names() == ["7", "8", "9", "10"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train-0-of-3.parquet train-2-of-3.parquet", "speak of 3 shards, and there are 2"),
        ("train-1-of-2.parquet test-0-of-1.parquet", "speak of 2 shards, and there are 1"),
        ("train_1.csv train_2.csv test.csv", "only Parquet is read in shards"),
    ],
)
def test_shards_that_cannot_be_joined_are_refused(tmp_path, names, message):
    for name in names.split():
        write(tmp_path, name, range(4))
    with pytest.raises(InputError, match=message):
        opened(tmp_path)


def test_files_stay_clients_where_that_may_be_meant_or_was_stored(tmp_path):
    layouts = {
        "numbered": ["train_1.csv", "train_2.csv"],
        "paired": ["a_test.csv", "a_train.csv", "b_test.csv", "b_train.csv"],
        "shards": ["test-0-of-1.parquet", "train-0-of-1.parquet"],
    }
    for folder, names in layouts.items():
        for name in names:
            write(tmp_path / folder, name, range(4))
        for settings in (LEGACY, {"split": "sites"}):
            assert clients(tmp_path / folder, **settings) == [n.partition(".")[0] for n in names]
    assert clients(tmp_path / "numbered") == ["train_1", "train_2"]
    with pytest.raises(InputError, match='"a_train" and "a_test" look like training and test'):
        clients(tmp_path / "paired")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("hidden", [-1, 999, "unknown", "?", "", np.nan])
def test_a_table_with_hidden_labels_gives_way_to_validation(tmp_path, suffix, hidden):
    write(tmp_path, f"train.{suffix}", range(40))
    write(tmp_path, f"test.{suffix}", [50, 51], hidden)
    assert opened(tmp_path).holds_out
    write(tmp_path, f"validation.{suffix}", [60, 61])
    site = opened(tmp_path)
    assert (doses(site.test), site.train.classes) == ([60, 61], ("0", "1"))
    assert f"test.{suffix} has no labels, so it is not used." in site.cautions
    if hidden == -1:
        assert doses(opened(tmp_path, **LEGACY).test) == [50, 51]


@pytest.mark.parametrize(
    ("labels", "warning"),
    [(0, 'Every held-out sample has the label "0"'), ([0, 1, -1] * 8, "8 held-out samples have")],
)
def test_labels_that_may_be_hidden_are_warned_of(tmp_path, labels, warning):
    write(tmp_path, "train.csv", range(4))
    write(tmp_path, "test.csv", range(24), labels)
    site = opened(tmp_path)
    assert len(site.test) == 24
    assert any(warning in caution for caution in site.cautions)


@pytest.mark.parametrize("hidden", [{"y_test": [-1, -1]}, {"y_test": [np.nan] * 2}, {}])
def test_an_archive_with_hidden_labels_gives_way_to_validation(tmp_path, hidden):
    parts = {"x_train": [[1], [2]], "x_test": [[50], [51]], "x_val": [[60], [61]]}
    np.savez(tmp_path / "a.npz", y_train=[0, 1], y_val=[1, 0], **parts, **hidden)
    site = opened(tmp_path / "a.npz")
    assert (doses(site.test), site.test.labels.tolist()) == ([60, 61], [1, 0])
    assert site.cautions == ("The archive's test part has no labels, so it is not used.",)
    if hidden.get("y_test") == [-1, -1]:
        assert doses(opened(tmp_path / "a.npz", **LEGACY).test) == [50, 51]


@pytest.mark.parametrize("hidden", ["unknown", "images", "test"])
def test_an_image_folder_with_hidden_labels_gives_way_to_validation(tmp_path, hidden):
    for folder in ("train/cat", "train/dog", "val/cat", "val/dog", f"test/{hidden}"):
        (tmp_path / folder).mkdir(parents=True)
        Image.linear_gradient("L").save(tmp_path / folder / "0.png")
    site = opened(tmp_path)
    assert site.test.counts() == {"cat": 1, "dog": 1}
    assert site.cautions == ("test has no labels, so it is not used.",)
    assert opened(tmp_path, **LEGACY).test.counts() == {hidden: 1}


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def split(datasets, labels, names=None):
    found = datasets.Dataset.from_dict(
        {"text": [f"t{n}" for n in range(len(labels))], "label": labels}
    )
    return found.cast_column("label", datasets.ClassLabel(names=names)) if names else found


@pytest.mark.parametrize("prefix", ["hf:", ""])
def test_a_set_that_save_to_disk_wrote_is_read(tmp_path, datasets, prefix):
    names = ["yes", "no"]
    parts = {"train": [0, 1, 1] * 9, "test": [-1, -1], "validation": [1, 0]}
    splits = datasets.DatasetDict({k: split(datasets, v, names) for k, v in parts.items()})
    splits.save_to_disk(tmp_path)
    site = opened(f"{prefix}{tmp_path}", **TEXTS)
    assert (site.train.classes, site.train.counts()) == (("yes", "no"), {"yes": 9, "no": 18})
    assert site.test.labels.tolist() == [1, 0]
    assert site.cautions == ('The split "test" has no labels, so it is not used.',)
    alone = opened(f"{prefix}{tmp_path}/train", **TEXTS)
    assert len(alone.train) + len(alone.test) == 27


@pytest.mark.parametrize(
    ("part", "labels", "names", "message"),
    [
        ("train", [0, None, 1], None, 'split "train": 1 samples have no label, the first in row 1'),
        ("train", ["a", "b", None], None, "no label, the first in row 2"),
        ("train", [0.0, np.nan], None, "no label, the first in row 1"),
        ("train", [0, -1, None], ["a", "b"], "2 samples have no label, the first in row 1"),
        ("train", [[0], [0, 1]], None, 'cells of "label" are lists or objects'),
        ("test", [0, 1], None, 'no split named "train", only "test"'),
    ],
)
def test_a_set_that_cannot_be_used_is_refused_with_the_cause(
    tmp_path, datasets, part, labels, names, message
):
    datasets.DatasetDict({part: split(datasets, labels, names)}).save_to_disk(tmp_path)
    with pytest.raises(InputError, match=message):
        opened(f"hf:{tmp_path}", **TEXTS)


def test_a_sets_missing_texts_and_labels_in_two_cases_are_warned_of(tmp_path, datasets):
    found = datasets.Dataset.from_dict({"text": ["a", None, "b"], "label": ["pos", "POS", "neg"]})
    datasets.DatasetDict(train=found, test=found).save_to_disk(tmp_path)
    missing, cases = opened(f"hf:{tmp_path}", **TEXTS).cautions
    assert "1 of 3 texts are missing" in missing
    assert '"POS", "pos" differ only in case' in cases


def test_a_sets_deep_and_missing_images_are_named(tmp_path, datasets):
    deep = Image.fromarray(np.arange(900, 964, dtype=np.uint16).reshape(8, 8))
    found = datasets.Dataset.from_dict({"image": [deep, None], "label": [0, 1]})
    datasets.DatasetDict(train=found, test=found).save_to_disk(tmp_path)
    site = opened(f"hf:{tmp_path}")
    assert "within 900 to 963" in site.cautions[0]
    assert opened(f"hf:{tmp_path}", pixel_range="900,963", image_size=8).train.one(0).max() == 255
    with pytest.raises(InputError, match=r"row 1: cannot read the image \(the cell is empty"):
        site.train.inputs()


def test_a_sets_own_script_is_never_run_nor_offered(tmp_path, datasets, monkeypatch):
    (folder := tmp_path / "notes").mkdir()
    (folder / "notes.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setattr("builtins.input", lambda _: "y")
    with pytest.raises(InputError, match="scripts are no longer supported"):
        opened(f"hf:{folder}", **TEXTS)
    assert not (tmp_path / "ran").exists()
