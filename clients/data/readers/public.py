"""The public data sets that are known by name."""

import contextlib
import io
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from filelock import FileLock

from clients.common.errors import InputError
from clients.data.readers.arrays import checked, is_idx_folder, read_idx
from clients.data.samples import Array
from clients.data.shared_cache import cache_folder

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")

TRAIN_SHAPES = {
    "digits": (1200, 28, 28, 1),
    "mnist": (60_000, 28, 28, 1),
    "fashion-mnist": (60_000, 28, 28, 1),
    "cifar10": (50_000, 32, 32, 3),
    "cifar100": (50_000, 32, 32, 3),
}
FASHION_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


def read_public(name: str) -> dict[str, Array]:
    """Read a public data set's arrays, and download them first if they are not on this machine."""
    if name == "digits":
        return _digits()
    if name == "fashion-mnist" and is_idx_folder(DEBIAN_FASHION):
        return read_idx(DEBIAN_FASHION)
    return _download(name)


def _digits() -> dict[str, Array]:
    """Scikit-learn's 8×8 digits, enlarged to 24×24 and framed to 28×28."""
    spec = find_spec("sklearn")
    assert spec is not None
    # Reading the file spares every worker the seconds that importing scikit-learn takes.
    table = np.loadtxt(Path(str(spec.origin)).parent / "datasets/data/digits.csv.gz", delimiter=",")
    table = table[np.random.default_rng(0).permutation(len(table))]
    small = np.round(table[:, :64].reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    x = np.pad(small.repeat(3, axis=1).repeat(3, axis=2), ((0, 0), (2, 2), (2, 2)))[..., None]
    y, n = table[:, 64].astype(np.int64), TRAIN_SHAPES["digits"][0]
    return {"x_train": x[:n], "y_train": y[:n], "x_test": x[n:], "y_test": y[n:]}


def _download(name: str) -> dict[str, Array]:
    import torchvision

    folder = cache_folder() / name
    dataset = getattr(
        torchvision.datasets, "FashionMNIST" if name == "fashion-mnist" else name.upper()
    )
    arrays = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "download.lock"), contextlib.redirect_stdout(io.StringIO()):
            for part in ("train", "test"):
                loaded = dataset(str(folder), train=part == "train", download=True)
                arrays[f"x_{part}"] = np.asarray(loaded.data)
                arrays[f"y_{part}"] = np.asarray(loaded.targets)
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"could not download {name} into {folder} ({reason}). Check the connection and "
            "delete that folder, or set data.path to an .npz file or a folder of IDX files."
        ) from None
    if name.startswith("cifar"):
        arrays["classes"] = np.array(loaded.classes)
    return checked(arrays, name)
