"""Tests requests for one person's rows in a user's own app."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Context, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.serverapp.strategy import FedAvg

from clients import kept_rows, site_mod
from clients.common.errors import InputError
from clients.own_app.kept_rows import filtering, look_up
from clients.protocol.own_app import PeopleOrder
from clients.protocol.people import Barred, SealedId
from fugas_app import Forgettable
from fugas_app.errors import RunError
from fugas_app.operations.status import status_of
from fugas_app.store.manifest_file import load_manifest
from tests.fugas_app.forgettable import test_older_api as older
from tests.own_apps import (
    WatchedGrid,
    bits,
    client_app,
    initial,
    last_findings,
    last_receipt,
    samples,
)


def rows_of(site, changed=(), wraps=True):
    """Every site has patients P-0 to P-9. The `changed` ones have other values."""
    inputs, targets = samples(site)
    ids = [f"P-{place % 10}" for place in range(len(targets))]
    targets = targets + np.array([(site, person) in changed for person in ids], "f4")
    return kept_rows((inputs, targets), ids) if wraps else (inputs, targets)


def grid_of(changed=(), unwrapped=(), **more):
    def data(context):
        site = context.node_config["partition-id"]
        return rows_of(site, changed, site not in unwrapped)

    return WatchedGrid(client_app(data=data), **more)


def trained(out, grid=None):
    wrapped = Forgettable(FedAvg(), out)
    wrapped.start(grid or grid_of(), initial(), 4, clean=True)
    return wrapped


def certificates(out):
    found = [json.loads(file.read_bytes()) for file in sorted(out.glob("certificates/*.json"))]
    return {certificate["reference"]: certificate["outcome"] for certificate in found}


@pytest.mark.parametrize("shared", [False, True])
def test_the_peoples_values_reach_no_later_model_and_their_ids_no_file(shared, tmp_path):
    gone = {(site, "P-3") for site in (range(4) if shared else [1])} | {(2, "P-7")}
    gone |= {(site, "P-7") for site in range(4) if shared}
    people = [
        {"id": "P-3", "site": None if shared else 1, "reference": "GDPR-1"},
        {"id": "P-7", "site": 2, "reference": "GDPR-2"},
    ]
    ends = []
    for changed in ((), gone, {(0, "P-4")}):
        wrapped = trained(out := tmp_path / str(len(changed)), grid := grid_of(changed))
        new = wrapped.forget(grid, people=people, shared_ids=shared)
        ends.append((bits(new), bits(wrapped.start(grid_of(changed), new, 2).arrays)))
        assert certificates(out) == {"GDPR-1": "retrained", "GDPR-2": "retrained"}
        assert len(grid.trained) == 2 * 4 * 4
        assert not [f for f in out.rglob("*") if f.is_file() and b"P-3" in f.read_bytes()]
        assert status_of(out)["problems"] == []
    assert ends[0] == ends[1]
    assert ends[0][0] != ends[2][0]


def test_a_mistyped_id_is_refused_and_holds_up_nobody(tmp_path):
    wrapped = trained(tmp_path)
    with pytest.raises(InputError, match=r'"1=P-30".*does not know that id'):
        wrapped.forget(grid := grid_of(), people={1: "P-30"})
    assert (grid.trained, load_manifest(tmp_path).inbox) == ([], [])
    with pytest.raises(InputError, match='"1=P-30"'):
        wrapped.forget(grid, people=["1=P-30", "1=P-3"], reference="A")
    assert certificates(tmp_path) == {"A": "retrained"}
    wrapped.forget(grid, people={1: "P-30"}, confirm_absent="P-30", reference="B")
    assert certificates(tmp_path)["B"] == "nothing-found"
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"P-3" in f.read_bytes()]


def test_a_request_is_checked_as_on_the_command_line(tmp_path, caplog):
    def data(context):
        return kept_rows(samples(0), ["anna-1", "Anna-1", "bert-2"] * 10)

    wrapped = trained(tmp_path, grid := WatchedGrid(client_app(data=data)))
    with pytest.raises(InputError, match="reference"):
        wrapped.forget(grid, people=["1=anna-1"] * 2, reference="ticket anna-1")
    wrapped.forget(grid, 2, people=["1=anna-1", "1=carl-3"], confirm_absent="1=carl-3")
    assert [r.levelname for r in caplog.records if "1=anna-1" in r.getMessage()] == ["WARNING"]
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"anna-1" in f.read_bytes()]
    assert "own-filter" in last_findings(tmp_path)


def test_a_site_that_ignores_what_kept_rows_returns_sends_no_update(tmp_path):
    def careless(context):
        rows_of(site := context.node_config["partition-id"])
        return samples(site)

    wrapped, grid = trained(tmp_path), WatchedGrid(client_app(data=careless))
    with pytest.raises(InputError, match=r'site "1".*num-examples'):
        wrapped.forget(grid, people={1: "P-3"})
    assert not load_manifest(tmp_path).requested()
    wrapped.start(grid, wrapped.forget(grid_of(), people={1: "P-3"}), 1)
    assert [reply.has_error() for reply in grid.replies] == [False, True, False, False]


def test_a_site_that_does_not_wrap_its_data_is_neither_certified_nor_trained_with(tmp_path):
    wrapped = trained(tmp_path)
    with pytest.raises(InputError, match=r'site "1".*kept_rows'):
        wrapped.forget(grid_of(unwrapped=[1]), people={1: "P-3"})
    assert not load_manifest(tmp_path).requested()
    new = wrapped.forget(grid_of(unwrapped=[0]), people={1: "P-3"})
    wrapped.start(grid := grid_of(unwrapped=[1]), new, 1)
    assert [reply.has_error() for reply in grid.replies] == [False, True, False, False]
    with pytest.raises(RunError, match=r'client "1".*kept_rows'):
        wrapped.forget(grid, 2)
    wrapped.forget(grid_of())
    assert load_manifest(tmp_path).forgotten().clients == ("2",)


def test_it_works_under_secure_aggregation_in_a_model_trained_without_us(tmp_path, monkeypatch):
    ends = []
    for changed in ((), {(1, "P-3")}):
        data = partial(rows_of, changed=changed)
        monkeypatch.setattr(
            older,
            "samples",
            lambda s, held_out=False, data=data: samples(s, True) if held_out else data(s),
        )
        how = {"people": {1: "P-3"}, "model": older.first(3), "clean": True}
        grid, out = older.grid_of(secaggplus_mod, site_mod), tmp_path / str(len(changed))
        ends.append(older.securely(Forgettable(older.make(), out, **how), grid, 3))
        assert last_receipt(out)["verdict"] == "retrained"
        assert len(grid.fits) == 1 + 3 * 4  # The first is the look-up, of which nothing is sent.
    assert all(map(partial(np.allclose, atol=1e-4), *ends))  # Its rounding is random.


@pytest.mark.parametrize(
    "make",
    [list, np.array, torch.tensor, pd.Series, lambda rows: torch.utils.data.Subset(rows, range(4))],
)
def test_any_kind_of_data_loses_those_rows_and_any_with_no_id(make):
    context, rows = Context(1, 1, {"partition-id": 0}, RecordDict(), {}), [10, 11, 12, 13]
    key = look_up(PeopleOrder(), context, None)["id_key"]
    order = PeopleOrder(barred=(Barred(ids={"r": SealedId.of("7", key)}).model_dump_json(),))
    with filtering(order, context, True):
        assert list(map(int, kept_rows(make(rows), np.array([7, 8, np.nan, 70])))) == [11, 13]
        with pytest.raises(InputError, match="3 ids for 4 rows"):
            kept_rows(make(rows), [7, 8, 9])
    assert kept_rows(rows, [7, 8, 9, 7]) is rows
