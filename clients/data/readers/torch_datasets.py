"""Samples from users' torch data sets, read one batch at a time."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clients.common.errors import InputError, own_frames, quoted, quoted_list
from clients.common.references import load_reference
from clients.data.samples import Array, DictInputs, Samples, Stream
from clients.data.seeding import seed_everything
from clients.data.site import Site
from clients.protocol.data_settings import DataSettings
from clients.protocol.problems import REGRESSION

PROBES = 32
_LABEL_KEYS = ("label", "labels", "target", "y")
MOST_TARGET_BYTES = 2 << 30
_TARGETS_REREAD = 8


def _array(value: Any) -> Array:
    if not hasattr(value, "shape") and not isinstance(value, list):
        raise InputError(
            f"a data set's inputs must be tensors, not {type(value).__name__}. Add a ToTensor step."
        )
    floating = getattr(value, "is_floating_point", bool)()  # NumPy has no bfloat16.
    array = np.asarray(value.detach().float() if floating else value)
    return array.astype(np.int64 if array.dtype.kind == "i" else np.float32, copy=False)


def _label(value: Any) -> Any:
    label = np.asarray(value)
    if label.size == 1:
        return label.item()
    if label.ndim != 1 or label.sum() != 1 or label.max() != 1:
        raise InputError(
            f"a label must be one class or a one-hot row, not of the shape {label.shape}."
        )
    return int(label.argmax())


def _inputs_and_label(item: Any, label_key: str = "label") -> tuple[Mapping[str, Any], Any]:
    """Split an item into its inputs by name, and its label. Unnamed inputs are numbered."""
    if isinstance(item, Mapping):
        if (key := next((k for k in (label_key, *_LABEL_KEYS) if k in item), None)) is None:
            raise InputError(f"the items have the keys {quoted_list(item)}. Set data.label-column.")
        inputs = {k: v for k, v in item.items() if k != key and not np.isscalar(v)}
        return inputs if len(inputs) != 1 else {"0": next(iter(inputs.values()))}, item[key]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError("a data set's items must be (input, label) pairs, or dicts.")
    # In (ids, mask, label) the label comes last, and in (input, label, index) it does not.
    place = next((n for n, part in enumerate(item) if n and np.size(np.asarray(part)) == 1), 1)
    if isinstance(item[0], Mapping):
        return item[0], item[place]
    return {str(n): part for n, part in enumerate(item[:place])}, item[place]


def stream_of(
    dataset: Any, labels: Sequence[Any] = (), label_key: str = "label", ragged: bool = False
) -> Stream:
    """Wrap a data set's inputs as a stream, which checks each item's label against `labels`.

    `ragged` says that the items differ in length.
    """

    def fields(row: int) -> dict[str, Array]:
        inputs, label = _inputs_and_label(dataset[row], label_key)
        if len(labels) and _label(label) != labels[row]:
            raise InputError(f"item {row} has another label than before, or than in `targets`.")
        return {name: _array(value) for name, value in inputs.items()}

    def read(row: int) -> Array:
        item = fields(row)["0"]
        return item.transpose(1, 2, 0) if item.ndim == 3 else item

    if not (first := fields(0)):
        raise InputError("the data set's items have a label, but no tensor.")
    shape = (0,) if ragged else next(iter(first.values())).shape
    stored = (len(dataset), *((*shape[1:], shape[0]) if len(shape) == 3 else shape))
    plain = list(first) == ["0"] and not ragged
    return Stream(read, stored, dataset) if plain else DictInputs(fields, stored, dataset)


def _scan_labels(dataset: Any, rows: Sequence[int], label_key: str) -> tuple[list[Any], bool]:
    """Return the labels of the items at `rows`, and whether those items differ in length."""
    labels, shapes = [], dict[tuple[Any, ...], int]()
    for row in rows:
        inputs, label = _inputs_and_label(dataset[row], label_key)
        labels.append(_label(label))
        shapes.setdefault(tuple(np.shape(value) for value in inputs.values()), row)
    (first, _), *others = shapes.items()
    for shape, row in others:
        if [s[1:] for s in shape] != [s[1:] for s in first] or len(first[0]) > 2:
            raise InputError(
                f"sample {row} has the shape {tuple(shape[0])}, but the first has "
                f"{tuple(first[0])}. Resize all samples to one shape."
            )
    return labels, bool(others)


def labels_at(dataset: Any, rows: Sequence[int]) -> list[Any]:
    """Read the labels of the items at `rows`."""
    return _scan_labels(dataset, rows, "label")[0]


def _class_names(dataset: Any) -> Sequence[str]:
    while not hasattr(dataset, "classes") and hasattr(dataset, "indices"):  # A Subset.
        dataset = getattr(dataset, "dataset", None)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return ()
    return names if len({name for name in names if isinstance(name, str)}) == len(names) else ()


def _map_style(dataset: Any) -> Any:
    """Return a data set, or the one that a DataLoader reads."""
    from torch.utils.data import DataLoader, Subset

    if isinstance(dataset, DataLoader):
        indices, dataset = getattr(dataset.sampler, "indices", None), dataset.dataset
        dataset = dataset if indices is None else Subset(dataset, [int(i) for i in indices])
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise InputError(
            f"expected a torch Dataset with a length and at least one (input, label) pair, "
            f"not {type(dataset).__name__}."
        )
    return dataset


def _with_targets(dataset: Any, data: DataSettings) -> Samples:
    """Wrap (input, target) pairs, for a task without classes. The targets stay in memory."""
    dataset = _map_style(dataset)
    if isinstance(dataset[0], tuple | list) and len(dataset[0]) > 2:
        raise InputError("items must be (input, target) pairs, or dicts if there are more inputs.")

    def read(row: int) -> Array:
        return np.asarray(_inputs_and_label(dataset[row], data.label_column)[1])

    first, count = read(0), len(dataset)
    if first.dtype.kind not in "biuf":
        raise InputError("a target must be a number or a tensor of numbers.")
    if data.task == REGRESSION and first.size != 1:
        raise InputError(
            f"a regression has one number as its target, not the shape {first.shape}. For more, "
            "write a task of your own."
        )
    if count * first.nbytes > MOST_TARGET_BYTES:
        raise InputError(f"the targets take more than the limit of {MOST_TARGET_BYTES >> 30} GiB.")
    targets = [read(row) for row in range(count)]
    for row, target in enumerate(targets):
        if target.shape != first.shape:
            raise InputError(
                f"item {row} has a target of the shape {target.shape}, but the first has "
                f"{first.shape}. Give all targets one shape."
            )
        if not np.isfinite(target).all():
            raise InputError(f"the target of item {row} is NaN or infinite. Mend or drop it.")
    if not all(np.array_equal(read(n), own) for n, own in enumerate(targets[:_TARGETS_REREAD])):
        raise InputError(
            "its targets change from one reading to the next, but are read only once. Take the "
            "random transforms off them."
        )
    stacked = np.stack(targets)
    if data.task == REGRESSION or stacked.dtype.kind == "f":
        stacked = (stacked.ravel() if data.task == REGRESSION else stacked).astype(np.float32)
    stream = stream_of(dataset, label_key=data.label_column)
    return Samples.without_classes(stream, stacked, known_by_name=True)


def samples_of(dataset: Any, label_key: str = "label", by_name: bool = True) -> Samples:
    """Wrap a map-style data set. With `by_name`, its `classes` name the labels."""
    dataset = _map_style(dataset)
    # `targets` spares a pass over the inputs, if it agrees with a sample of the items.
    targets = getattr(dataset, "targets", ())
    probes = np.linspace(0, len(dataset) - 1, PROBES, dtype=int).tolist()
    labels = np.asarray(() if targets is None else targets).tolist()
    ragged = False
    expected = ([labels[row] for row in probes], False) if len(labels) == len(dataset) else None
    if not expected or _scan_labels(dataset, probes, label_key) != expected:
        labels, ragged = _scan_labels(dataset, range(len(dataset)), label_key)
    if len(set(labels)) == len(labels) > 20 and len(dataset[0]) > 2:
        raise InputError(
            "the items' second part is different for each, so it is an index and no label. Return "
            "(input, label) pairs."
        )
    samples = Samples.of(stream_of(dataset, labels, label_key, ragged), labels, known_by_name=True)
    names = _class_names(dataset) if by_name else ()
    if not all(name.isdecimal() and int(name) < len(names) for name in samples.classes):
        return samples
    numbers = tuple(map(int, samples.classes))
    return replace(samples, classes=tuple(names[n] for n in numbers), numbers=numbers)


def takes_client(reference: str) -> bool:
    """Tell whether a user's data function has the parameter `client_id`."""
    return "client_id" in inspect.signature(load_reference(reference)).parameters


def read_function(reference: str, offered: Mapping[str, Any], data: DataSettings) -> Site:
    """Call a user's function, which returns a training set or a (training, test) pair."""

    def read(part: Any) -> Samples:
        return samples_of(part, label) if data.has_classes else _with_targets(part, data)

    function, label = load_reference(reference), data.label_column
    try:
        wanted = inspect.signature(function).parameters
        seed_everything(0)  # Every process must draw the same split.
        result = function(**{name: value for name, value in offered.items() if name in wanted})
        pair = isinstance(result, tuple | list) and len(result) == 2
        train, test = result if pair else (result, None)
        held_out = None if test is None else read(test)
        return Site.of(read(train), held_out, data.holdout)
    except Exception as error:
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(
            f"the data from {quoted(reference)} cannot be used: {kind}{error}{own_frames(error)}"
        ) from error
