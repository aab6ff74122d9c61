"""Leave the rows of forgotten people out of a user's own data set."""

from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from flwr.app import Context, Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common.serde import recorddict_from_proto
from flwr.proto.recorddict_pb2 import RecordDict as Encoded

from clients.common.errors import InputError
from clients.data.people import People, public_key
from clients.data.sample_lists import unusable_ids
from clients.node_config import NodeConfig
from clients.own_app.mods import bare_training, calling_app
from clients.own_app.site_id import site_id
from clients.protocol.data_settings import DataSettings
from clients.protocol.own_app import PeopleOrder
from clients.protocol.people import Barred

Data = TypeVar("Data")
_MISSING = ("nan", "none", "null", "<na>", "na", "n/a")


class _Filter:
    """Knows whom to leave out while one message is handled, and notes the ids that it is shown."""

    def __init__(self, order: PeopleOrder, context: Context) -> None:
        config = context.node_config
        own, shared = (str(config[k]) if k in config else None for k in ("tracer-key", "id-key"))
        node = NodeConfig(
            site_id(context), key_file=own, id_key_file=shared, simulated="client-id" not in config
        )
        self.keys = node.id_keys(DataSettings(shared_ids=order.shared_ids))
        self._barred = list(map(Barred.model_validate_json, order.barred))
        self.seen: dict[tuple[str, ...], int] = {}
        """For each list of ids, how many rows were kept."""

    def require_used(self, reply: Message) -> None:
        """Refuse an update that counts all rows of a data set which has lost some."""
        kept = self.seen.values()
        whole = {*map(len, self.seen)} - {*kept, sum(kept)}
        for metrics in reply.content.metric_records.values() if reply.has_content() else ():
            if metrics.get("num-examples", metrics.get("num_examples")) in list(whole):
                raise InputError(
                    "its num-examples still counts a forgotten person's rows. Train on what "
                    "clients.kept_rows returns, and count that"
                )

    def people_among(self, ids: Sequence[str]) -> People:
        """The owners of a data set's rows, with those whom the site must leave out."""
        unusable = unusable_ids(ids, _MISSING)
        unnamed = [place for place, name in enumerate(ids) if name in unusable]
        owners = [(name, place) for place, name in enumerate(ids)]
        return People(owners, [""] * len(ids), self._barred, self.keys, unnamed)


_FILTER: ContextVar[_Filter | None] = ContextVar("fugas_filter", default=None)


def _rows(data: Any, places: list[int]) -> Any:
    if isinstance(data, tuple):
        return tuple(_rows(part, places) for part in data)
    if isinstance(data, list):
        return [data[place] for place in places]
    if hasattr(data, "iloc"):  # pandas
        return data.iloc[places]
    if hasattr(data, "column_names"):  # Hugging Face
        return data.select(places)
    if hasattr(data, "dtype"):
        return data[places]
    from torch.utils.data import Subset

    return Subset(data, places)


def kept_rows(data: Data, ids: Iterable[Any]) -> Data:
    """Return `data` without the rows of anyone who has been forgotten. `ids` has each row's id.

    `data` is a map-style data set, an array, a tensor, a list, a data frame, or a tuple of such.
    Call it wherever a site loads its data, while it handles a message, and do not cache its result.
    """
    names = tuple(str(each.item() if hasattr(each, "item") else each) for each in ids)
    for part in data if isinstance(data, tuple) else (data,):
        if (count := np.shape(part)[0] if hasattr(part, "dtype") else len(part)) != len(names):  # type: ignore[arg-type]
            raise InputError(f"kept_rows got {len(names):,} ids for {count:,} rows.")
    if (active := _FILTER.get()) is None:
        return data
    places = np.flatnonzero(~active.people_among(names).left_out).tolist()
    active.seen[names] = len(places)
    return _rows(data, places) if len(places) < len(names) else data


@contextmanager
def filtering(order: PeopleOrder, context: Context, is_needed: bool) -> Iterator[_Filter]:
    """In the block, `kept_rows` follows the order. If it `is_needed`, the block must call it."""
    token = _FILTER.set(active := _Filter(order, context))
    try:
        yield active
    finally:
        _FILTER.reset(token)
    if is_needed and not active.seen:
        raise InputError(
            "it did not pass its data through clients.kept_rows for this message, so it cannot "
            "leave a person out"
        )


def look_up(order: PeopleOrder, context: Context, asked: Metadata) -> dict[str, Any]:
    """Answer a handshake's questions about people, as fields of a `SiteReply`."""
    found: dict[str, Any] = {}
    try:
        with filtering(order, context, is_needed=bool(order.trial)) as active:
            found["id_key"] = public_key(active.keys[-1])
            if order.trial:
                content = recorddict_from_proto(Encoded.FromString(b64decode(order.trial)))
                (metadata := copy(asked)).message_type = "train"
                trial = make_message(metadata, content)
                blank = replace(context, state=RecordDict())
                active.require_used(bare_training(calling_app())(trial, blank))
        ids = [name for names in active.seen for name in names]
        return found | {"sightings": active.people_among(ids).sightings(lambda _: {})}
    except InputError as error:
        return found | {"people_problem": str(error).rstrip(".")}
