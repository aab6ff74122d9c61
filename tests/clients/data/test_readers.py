"""Tests reading archives, IDX files, image folders, torch data sets and Hugging Face sets."""

import gzip
import struct
import urllib.error

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from clients.common.errors import InputError
from clients.common.text import read_sample_list
from clients.data.readers import images, public, torch_datasets
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_partition, open_site
from clients.data.samples import Stream
from clients.protocol.data_settings import DataSettings
from tests import own_code

DATA = DataSettings(image_size=16)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


def write_npz(file, **changes):
    arrays = {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS, "y_test": LABELS} | changes
    np.savez(file, **{name: array for name, array in arrays.items() if array is not None})
    return str(file)


def write_idx(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for kind, array in (("images-idx3", PIXELS[..., 0]), ("labels-idx1", LABELS.astype("u1"))):
            header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + array.tobytes())
            )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"x_train": PIXELS.transpose(0, 3, 1, 2)},
        {"x_train": PIXELS.astype(int)},
        {"y_train": LABELS[:, None] * 1.0},
    ],
)
def test_npz_layouts_read_alike(tmp_path, changes):
    site = open_site(
        write_npz(tmp_path / "d.npz", classes=np.array(["z", "y", "x"]), **changes), "c", DATA
    )
    np.testing.assert_array_equal(site.train.inputs(), PIXELS)
    assert (site.train.labels.tolist(), site.train.classes) == (LABELS.tolist(), ("z", "y", "x"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": None}, "needs x_train and y_train"),
        ({"y_train": LABELS[:3]}, "one label for each"),
        ({"y_train": LABELS / 2}, "0.5 is not a class"),
        ({"x_train": np.full((6, 2), np.nan)}, r"x_train\[0\] holds NaN"),
        ({"classes": np.array(["a"])}, "must count from 0 to 0"),
    ],
)
def test_bad_npz(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        open_site(write_npz(tmp_path / "d.npz", **changes), "c", DATA)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    with pytest.raises(InputError, match="never unpickled"):
        open_site(write_npz(tmp_path / "d.npz", y_train=np.array([Trap()] * 6)), "c", DATA)
    assert not (tmp_path / "sprung").exists()


def test_idx_and_cut_files(tmp_path):
    write_idx(tmp_path / "idx")
    site = open_site(str(tmp_path / "idx"), "c", DATA)
    np.testing.assert_array_equal(site.test.inputs(), PIXELS[..., :1])
    write_npz(tmp_path / "d.npz")
    for file, source in (("idx/t10k-images-idx3-ubyte.gz", "idx"), ("d.npz", "d.npz")):
        (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-30])
        with pytest.raises(InputError, match=f"{file} is damaged or cut short"):
            open_site(str(tmp_path / source), "c", DATA)


def test_a_download_happens_once_and_a_failed_one_names_the_way_out(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("FUGAS_CACHE", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", refuse)
    with pytest.raises(InputError, match=r"could not download mnist.*data\.path"):
        public.read_public("mnist")

    def serve(url, download_root, filename, md5):
        write_idx(tmp_path / "mirror")
        content = gzip.decompress((tmp_path / "mirror" / filename).read_bytes())
        (tmp_path / download_root / filename.removesuffix(".gz")).write_bytes(content)

    for source in (serve, refuse):
        monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", source)
        np.testing.assert_array_equal(public.read_public("mnist")["x_train"], PIXELS[..., :1])


def test_debians_fashion_folder_is_found_unnamed(tmp_path, monkeypatch):
    write_idx(tmp_path)
    monkeypatch.setattr(public, "DEBIAN_FASHION", tmp_path)
    assert len(open_partition(DataSettings(name="fashion-mnist"), 0, 2, 0).train) == 3


def test_own_data_under_a_public_name_is_not_public(tmp_path):
    assert open_partition(DataSettings(name="digits"), 0, 2, 0).public
    assert not open_partition(
        DataSettings(name="digits", path=write_npz(tmp_path / "d.npz")), 0, 2, 0
    ).public


def test_workers_map_one_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("FUGAS_SCRATCH", str(tmp_path))
    first, second = (open_partition(DataSettings(), index, 2, 0) for index in range(2))
    assert first.train.source is second.train.source
    assert isinstance(first.train.source.base, np.memmap)


def write_images(folder):
    grey = Image.new("L", (20, 30), 100)
    files = {
        "cat/a.png": grey.convert("RGB").resize((64, 7)),
        "cat/B.JPG": grey,
        "cat/more/c.Png": grey.convert("RGBA"),
        "dog/d.gif": grey.convert("P"),
        "dog/e.TIF": grey.convert("CMYK"),
        "dog/f.png": Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)),
    }
    for name, image in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
    for stray in (".DS_Store", "cat/.DS_Store", "cat/._a.png", "dog/Thumbs.db", "dog/notes.txt"):
        (folder / stray).write_bytes(b"\0junk")


@pytest.mark.parametrize("memory", [1 << 30, 0])
def test_images_in_mixed_sizes_modes_and_cases_read_alike(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(images, "MOST_BYTES_IN_MEMORY", memory)
    write_images(tmp_path)
    samples = images.read_image_folder(tmp_path, DATA).samples
    assert samples.counts() == {"cat": 3, "dog": 3}
    assert isinstance(samples.source, Stream) == (memory == 0)
    np.testing.assert_allclose(samples.inputs(), np.full((6, 16, 16, 3), 100), atol=1)


def test_a_damaged_or_misplaced_image_is_named(tmp_path):
    write_images(tmp_path)
    (tmp_path / "dog/f.png").write_bytes((tmp_path / "dog/f.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"cannot read the image .*f\.png"):
        images.read_image_folder(tmp_path, DATA)
    (tmp_path / "dog/f.png").rename(tmp_path / "f.png")
    with pytest.raises(InputError, match=r"f\.png lies in no class folder"):
        images.read_image_folder(tmp_path, DATA)


def test_a_folder_of_sites_is_told_from_one_data_set(tmp_path):
    for site in ("sites/b-10", "sites/b-2/train", "sites/b-2/test", "pool"):
        write_images(tmp_path / site)
    write_npz(tmp_path / "sites/a.npz")
    assert list(site_entries(DataSettings(path=str(tmp_path / "sites")))) == ["a", "b-2", "b-10"]
    assert not site_entries(DataSettings(path=str(tmp_path / "pool")))
    assert not site_entries(DataSettings(path=str(tmp_path / "sites/b-2")))
    assert len(open_site(str(tmp_path / "sites/b-2"), "b-2", DATA).test) == 6


def test_a_dataset_larger_than_memory_is_streamed():
    own_code.Endless.reads = 0
    site = open_site("tests.own_code:endless", "c", DATA)
    assert (len(site.train), site.train.shape) == (100_000, (3, 1024, 1024))
    assert torch.tensor(site.train[5:7].inputs())[:, 0, 0, 0].tolist() == [5, 6]
    assert own_code.Endless.reads < 2 * torch_datasets.PROBES + 10


@pytest.mark.slow
def test_hugging_face_data_sets(tmp_path):
    pytest.importorskip("datasets")
    for part in ("train", "test"):
        for label, shade in (("cat", 10), ("dog", 200)):
            (tmp_path / part / label).mkdir(parents=True)
            Image.new("L", (5, 9), shade).save(tmp_path / part / label / "0.png")
    site = open_site(f"hf:{tmp_path}", "c", DATA)
    assert site.train.counts() == site.test.counts() == {"cat": 1, "dog": 1}
    assert site.train.inputs()[:, 0, 0, 0].tolist() == [10, 200]


def test_sample_lists_as_windows_writes_them(tmp_path):
    (tmp_path / "list.txt").write_bytes('cat\\a.png\r\n\r\n "./dog/b c.png" \r\n'.encode("utf-16"))
    assert read_sample_list(tmp_path / "list.txt") == {"cat/a.png": 1, "dog/b c.png": 3}


@pytest.mark.slow
def test_a_hub_set_of_texts_with_hidden_test_labels_is_measured_on_its_validation_part(tmp_path):
    pytest.importorskip("datasets")
    for part, labels in {"train": [0, 1, 0], "validation": [1, 0], "test": [-1]}.items():
        rows = "".join(f"{part} {n},{label}\n" for n, label in enumerate(labels))
        (tmp_path / f"{part}.csv").write_text("sentence,label\n" + rows)
    site = open_site(f"hf:{tmp_path}", "c", DataSettings(text_column="sentence"))
    assert [item["text"] for item in site.test.inputs()] == ["validation 0", "validation 1"]
