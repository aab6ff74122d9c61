"""Give each retraining a `context.state` of its own, since the old one has learnt the old model."""

from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import ConfigRecord, RecordDict

from clients.protocol.own_app import SiteOrder

_OURS = "fugas.state"
"""The record that names the state in use. Those set aside are "fugas.state/NAME/THEIR KEY"."""


def switch_state(state: RecordDict, order: SiteOrder) -> None:
    """Set the app's records aside, and bring back those that the order names."""
    in_use = str(state.config_records.get(_OURS, {"name": ""})["name"])
    records = {
        key if key.startswith(_OURS) else f"{_OURS}/{in_use}/{key}": state.pop(key)
        for key in list(state)
    }
    records.pop(_OURS, None)
    for key, record in records.items():
        _, name, own_key = key.split("/", 2)
        if name != order.state and name not in order.drop:
            state[key] = record
        elif name == order.state and not order.anew:
            state[own_key] = record
    if order.state:
        state[_OURS] = ConfigRecord({"name": order.state})


@contextmanager
def only_the_apps(state: RecordDict) -> Iterator[None]:
    """Hide all that is set aside, within a `with` block."""
    hidden = {key: state.pop(key) for key in list(state) if key.startswith(_OURS)}
    try:
        yield
    finally:
        state.update(hidden)
