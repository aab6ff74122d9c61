"""Work out what a data setting points at, and open it as one client's site."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from clients.common.errors import InputError, quoted, quoted_list, suggestion
from clients.common.references import is_reference
from clients.data.readers.arrays import id_arrays, is_idx_folder, read_idx, read_npz, site_of
from clients.data.readers.documents import documents_below, read_documents, unread_beside
from clients.data.readers.folders import (
    own_files,
    parts_of,
    passed_over,
    read_shared_table,
    site_entries,
)
from clients.data.readers.held_out import labels_are_hidden, placeholder_warnings, unused_warning
from clients.data.readers.huggingface import is_saved_dataset, read_hub
from clients.data.readers.images import entries, read_image_folder
from clients.data.readers.public import FASHION_CLASSES, TRAIN_SHAPES, read_public
from clients.data.readers.torch_datasets import read_function, takes_client
from clients.data.samples import label_text
from clients.data.shared_cache import shared_arrays
from clients.data.site import Site
from clients.data.split import split_pool
from clients.data.tables.origin import TableOrigin
from clients.protocol.data_settings import DataSettings
from clients.protocol.problems import LANGUAGE


def check_name(data: DataSettings) -> None:
    """Refuse a `data.name` that names no known data set, unless `data.path` takes its place."""
    known = data.name in TRAIN_SHAPES or is_reference(data.name) or data.name.startswith("hf:")
    if not known and data.path is None:
        raise InputError(
            f"there is no data set {quoted(data.name)}. {suggestion(data.name, TRAIN_SHAPES)} "
            "For your own data, set data.path."
        )


def _require_task(source: object, data: DataSettings, *tasks: str) -> None:
    """Refuse a source that can serve classification and these `tasks`, if the task is another."""
    if not (data.has_classes or data.task in tasks):
        other = "a Hugging Face set" if data.task == LANGUAGE else "a torch Dataset as data.name"
        raise InputError(
            f"task={data.task} cannot read {source}. Give it tables as data.path, or {other}."
        )


def open_site(
    source: str, client: str, data: DataSettings, seed: int = 0, clients: int | None = None
) -> Site:
    """Open a path, ``module:function`` or ``hf:name`` as the data of one client, or as a pool."""
    if source.startswith("hf:"):
        _require_task(source, data, LANGUAGE)
        site = read_hub(source.removeprefix("hf:"), data)
    elif is_reference(source) and not Path(source).exists():
        if data.task == LANGUAGE:
            _require_task(source, data)
        offered = {"client_id": client, "seed": seed, "num_clients": clients}
        site = read_function(source, offered, data)
    else:
        site = _open_path(Path(source).expanduser(), data, client)
    if data.client_column and not isinstance(site.table, TableOrigin):
        raise InputError(f"data.client-column is for a table, and {source} is none. Unset it.")
    return replace(site, client=client, cautions=site.cautions + placeholder_warnings(site))


def _open_path(path: Path, data: DataSettings, client: str) -> Site:
    if not path.exists():
        raise InputError(f"the data path {path} does not exist. Check it for a typing mistake.")
    if path.is_file() and path.suffix.lower() == ".npz":
        _require_task(path, data)
        how = f"npz {data.pixel_range} {data.rules}"
        arrays = shared_arrays(how, [path], lambda: read_npz(path, data))
        return site_of(arrays, path, data, id_arrays(path, len(arrays["x_train"]), data))
    if is_saved_dataset(path):
        _require_task(path, data, LANGUAGE)
        return read_hub(str(path), data)
    if path.is_dir() and is_idx_folder(path):
        _require_task(path, data)
        how = f"idx {data.pixel_range}"
        arrays = shared_arrays(how, entries(path), lambda: read_idx(path, data.pixel_range))
        return site_of(arrays, path, data)
    parts = parts_of(path, data) if path.is_dir() else [path]
    files = own_files(path, data) if not parts else []
    if files and not any(entry.is_dir() for entry in entries(path)):
        if len(files) > 1:
            raise InputError(
                f"{path} holds several data files ({quoted_list(f.name for f in files)}). "
                "Keep one, or name them train and test."
            )
        site = _open_path(files[0], data, client)
        return replace(site, cautions=site.cautions + unread_beside(files, data))
    train, *held_out = parts or [path]
    if train.is_dir() and documents_below(train, data):
        _require_task(path, data, LANGUAGE)
        return read_documents(train, held_out, data)
    if train.is_dir():
        _require_task(path, data)
        return _open_images(train, held_out, data)
    from clients.data.readers.table import open_tables, read_table  # Late, since it imports Arrow.

    read = read_shared_table if data.client_column else read_table
    return open_tables([train, *held_out], data, client, read)


def _class_folders(folder: Path) -> list[str]:
    found = entries(folder) if folder.is_dir() else []
    return [label_text(entry.name) for entry in found if entry.is_dir()]


def _open_images(folder: Path, held_out: Sequence[Path], data: DataSettings) -> Site:
    train, cautions = read_image_folder(folder, data)
    test = None
    for part in held_out:
        classes = _class_folders(part)
        if classes == [part.name] and data.rules.finds_nested_parts:
            classes = _class_folders(part / part.name)
        is_hidden = data.rules.skips_hidden_labels and labels_are_hidden(train.classes, classes)
        if classes and not is_hidden:
            test, more = read_image_folder(part, data)
            cautions += tuple(f"In {part.name}: {c}" for c in more if c not in cautions)
            break
        cautions += (unused_warning(part.name),)
    return Site.of(train, test, data.holdout, cautions=cautions)


@lru_cache(maxsize=1)
def open_pool(data: DataSettings, seed: int = 0, clients: int | None = None) -> Site:
    """Open the one data set that a simulation splits among its clients."""
    check_name(data)
    if data.path is None and data.name in TRAIN_SHAPES:
        _require_task(quoted(data.name), data)
        arrays = shared_arrays(data.name, (), lambda: read_public(data.name))
        pool = site_of(arrays, data.name, data)
    else:
        pool = open_site(data.path or data.name, "", data, seed, clients)
    # A preset's name stays when data.path is set, so the name alone does not make data public.
    if TRAIN_SHAPES.get(data.name) != pool.train.source.shape:
        return pool
    if data.name == "fashion-mnist" and np.array_equal(pool.train.classes, list("0123456789")):
        named = [replace(part, classes=FASHION_CLASSES) for part in (pool.train, pool.test)]
        pool = replace(pool, train=named[0], test=named[1])
    return replace(pool, public=data.path is None or len(pool.test) == 10_000)


@lru_cache(maxsize=1)
def _split(data: DataSettings, clients: int, seed: int) -> list[Site]:
    # Only a function can depend on these. Any other pool is read once for all seeds.
    pool = open_pool(data, seed, clients) if is_reference(data.name) else open_pool(data)
    digest = hashlib.sha256(f"{clients} {pool.train.source.shape}".encode())
    for samples in (pool.train, pool.test):
        digest.update((samples.labels if samples.targets is None else samples.targets).tobytes())
    digest.update("".join(pool.train[:: 1 + len(pool.train) // 5000].fingerprints()).encode())
    return split_pool(replace(pool, pool=digest.hexdigest()), data, clients, seed)


def partition_id(data: DataSettings, index: int) -> str:
    """Return the id of a simulation's client at `index`, without opening its data."""
    sites = list(site_entries(data))
    if sites and index >= len(sites):
        raise InputError(
            f"{data.path} holds {len(sites)} clients, but the federation has more nodes. "
            f"Set num-supernodes={len(sites)}."
        )
    return sites[index] if sites else str(index)


@lru_cache(maxsize=4)
def folder_cautions(data: DataSettings) -> tuple[str, ...]:
    """Warn of the tables that lie in a folder of sites, but are not read as clients."""
    if not (sites := list(site_entries(data).values())) or data.client_column:
        return ()
    return unread_beside(sites, data) or passed_over(entries(Path(str(data.path))), sites)


def open_partition(data: DataSettings, index: int, clients: int, seed: int) -> Site:
    """Open the data of a simulation's client at `index`, which has no data setting of its own."""
    client = partition_id(data, index)
    if sites := site_entries(data):
        site = open_site(str(sites[client]), client, data)
        return replace(site, cautions=site.cautions + folder_cautions(data))
    if data.path is None and is_reference(data.name) and takes_client(data.name):
        return open_site(data.name, client, data, seed, clients)
    if not 0 <= index < clients:
        raise InputError(f"partition-id is {index}, but must be from 0 to {clients - 1}.")
    return _split(data, clients, seed)[index]


def close_sources() -> None:
    """Drop all cached data, so that the next call reads the files anew."""
    for cache in (site_entries, folder_cautions, read_shared_table, open_pool, _split):
        cache.cache_clear()
