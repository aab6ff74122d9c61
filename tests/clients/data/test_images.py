"""Tests that images keep their contrast, and that what is lost or mistaken in them is named."""

import numpy as np
import pytest
from PIL import Image

from clients.common.errors import InputError, data_unquoted
from clients.data.readers import images
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import open_site
from clients.protocol.data_settings import DataSettings
from fugas_app.settings.loading import build_settings

RAMP = np.linspace(0, 255, 64).round().reshape(8, 8)
TWELVE_BITS = (900 + RAMP).astype(np.uint16)


def write(folder, *names, pixels=RAMP.astype(np.uint8)):  # noqa: B008
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)


def read(folder, **settings):
    return images.read_image_folder(folder, DataSettings(image_size=8, grey=True, **settings))


@pytest.mark.parametrize("memory", [1 << 30, 0])
@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("a.png", TWELVE_BITS, "within 900 to 1,155, on a scale of 0 to 65,535"),
        ("a.tif", TWELVE_BITS.astype(">u2"), "within 900 to 1,155"),
        ("a.pgm", TWELVE_BITS + 32000, "within 32,900 to 33,155"),
        ("a.tif", (8 * RAMP - 1000).astype(np.int32), "-1,000 to 1,040, and are cut off"),
        ("a.tif", (RAMP / 255).astype(np.float32), "floats.* 0 to 1"),
    ],
)
def test_deep_images_name_their_range_and_keep_their_contrast_with_it(
    tmp_path, monkeypatch, memory, name, pixels, message
):
    monkeypatch.setattr(images, "MOST_BYTES_IN_MEMORY", memory)
    monkeypatch.setenv("FUGAS_SCRATCH", str(tmp_path))
    write(folder := tmp_path / "images", f"cat/{name}", f"dog/{name}", pixels=pixels)
    with pytest.raises(InputError, match=rf"{message}.*data\.pixel-range"):
        raise InputError(*read(folder).cautions)  # Floats are refused, and the others warned of.
    samples, cautions = read(folder, pixel_range=(float(pixels.min()), float(pixels.max())))
    np.testing.assert_array_equal(samples.inputs()[..., 0], [RAMP, RAMP])
    assert not cautions


def test_one_scale_serves_all_images_and_leaves_those_of_8_bits(tmp_path):
    write(tmp_path, "cat/a.png", pixels=np.full((8, 8), 1000, np.uint16))
    write(tmp_path, "cat/b.png", pixels=np.full((8, 8), 5000, np.uint16))
    write(tmp_path, "cat/c.png", pixels=np.full((8, 8), 7, np.uint8))
    assert read(tmp_path, pixel_range="0,4000").samples.inputs()[:, 0, 0, 0].tolist() == [
        64,
        255,
        7,
    ]


def test_a_saturated_pixel_does_not_hide_a_narrow_range(tmp_path):
    pixels = np.tile(TWELVE_BITS, (8, 8))
    pixels[0, 0] = 65535
    write(tmp_path, "cat/a.png", pixels=pixels)
    assert "within 900 to 1,155" in read(tmp_path).cautions[0]


@pytest.mark.parametrize("given", ["5", "9,1", "1,1", "1,2,3", "0,inf"])
def test_a_pixel_range_is_two_rising_numbers(given):
    with pytest.raises(InputError, match=r"data\.pixel-range"):
        build_settings(None, {"data.pixel-range": given})


def test_dark_images_further_pages_and_unread_files_are_warned_of(tmp_path):
    write(tmp_path, "cat/a.png", pixels=(RAMP > 99).astype(np.uint8))
    page = Image.new("L", (8, 8))
    page.save(tmp_path / "cat/b.tif", save_all=True, append_images=[page])
    for name in ("c.jfif", "d.jfif", "notes.txt"):
        (tmp_path / "cat" / name).touch()
    dark, pages, unread = read(tmp_path).cautions
    assert "only the levels 0 to 1" in dark
    assert "only the first is read" in pages
    assert '2 files that end in ".jfif" are not read' in unread


@pytest.mark.parametrize(
    "pair", [("images", "masks"), ("Img", "Ground Truth"), ("train_images", "train_labels")]
)
def test_images_and_their_masks_are_no_classes(tmp_path, pair):
    write(tmp_path, *(f"{kind}/{folder}/0.png" for kind in ("high", "low") for folder in pair))
    site = site_entries(DataSettings(path=str(tmp_path)))["high"]
    with pytest.raises(InputError, match=f'"{pair[0]}" and "{pair[1]}".*segmentation masks'):
        read(site)
    for meant in ({"classes": pair}, {"reader_version": 1}):
        assert set(read(site, **meant).samples.classes) == set(pair)


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ("cat/masks/0.png", 'named "masks" look like segmentation masks'),
        ("cat/0_mask.png", 'named like another image plus "mask"'),
        ("cat/0_Segmentation_1.png", 'plus "segmentation"'),
        ("mask/0.png", None),
        ("cat/with_mask.png", None),
    ],
)
def test_masks_among_a_classes_images_are_warned_of(tmp_path, other, warning):
    write(tmp_path, "cat/0.png", other)
    assert [warning in found for found in read(tmp_path).cautions] == ([True] if warning else [])


@pytest.mark.parametrize("memory", [1 << 30, 0])
@pytest.mark.parametrize(
    "name", ["cat/PAT-3/a.png", "PAT-3.png", "cat/PAT-3" + "/a" * 9, "cat/PAT-3.txt", "cat/a.PAT-3"]
)
def test_only_the_site_is_told_the_name_of_a_file(tmp_path, monkeypatch, memory, name):
    def message():
        settings = DataSettings(text_column="text" if name.endswith("txt") else None, holdout=1e-9)
        try:
            site = open_site(str(tmp_path), "c", settings)
            site.train.inputs()
        except InputError as error:
            return str(error).upper()
        return " ".join(site.cautions).upper()

    monkeypatch.setattr(images, "MOST_BYTES_IN_MEMORY", memory)
    write(tmp_path, "cat/0.png")
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(b"\xff")
    assert "PAT-3" in message()
    with data_unquoted():
        assert message()
        assert "PAT-3" not in message()


def archive(tmp_path, x_train, x_test=None, **settings):
    x_test = x_train if x_test is None else x_test
    parts = {"x_train": np.stack([x_train] * 2), "x_test": np.stack([x_test] * 2)}
    np.savez(tmp_path / "a.npz", y_train=[0, 1], y_test=[0, 1], **parts)
    return open_site(str(tmp_path / "a.npz"), "c", DataSettings(**settings))


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (TWELVE_BITS, "900 to 1,155, which reach the model unscaled"),
        (RAMP - 1000, "-1,000 to -745, which reach the model unscaled"),
        (RAMP, "0 to 255, which reach the model unscaled"),
    ],
)
def test_an_archives_deep_images_do_the_same(tmp_path, monkeypatch, pixels, message):
    monkeypatch.setenv("FUGAS_SCRATCH", str(tmp_path))
    assert [message in found for found in archive(tmp_path, pixels).cautions] == [True]
    site = archive(tmp_path, pixels, pixel_range=(int(pixels.min()), int(pixels.max())))
    np.testing.assert_array_equal(site.test.inputs()[0, ..., 0], RAMP)
    assert not site.cautions


@pytest.mark.parametrize(
    ("x_train", "x_test", "message"),
    [
        ((RAMP > 99).astype(int), None, "sees only 2 of 256 grey levels"),
        (RAMP.astype(np.uint8), RAMP / 255, "Save both in one type"),
        (np.ones((13, 8, 8)), None, "13 × 8 pixels with 8 channels"),
    ],
)
def test_an_archives_doubtful_scale_or_layout_is_warned_of(tmp_path, x_train, x_test, message):
    assert [message in found for found in archive(tmp_path, x_train, x_test).cautions] == [True]
