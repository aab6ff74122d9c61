"""Tests that a federation on real nodes sends few messages, with its arrays packed into one."""

from collections import Counter

import pytest
from flwr.common import Parameters
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from hypothesis import given
from hypothesis import strategies as st

from clients.common.errors import InputError
from clients.protocol.packing import joined, parted
from tests.grids import DeployedGrid
from tests.support import forget, receipt, run, write_sites

SITES = ("north", "south", "west")


@pytest.fixture
def nodes(tmp_path):
    files = write_sites(tmp_path, **dict.fromkeys(SITES, "abc"))
    configs = [{"client-id": site, "data": str(file)} for site, file in files.items()]
    values = {"clients": 3, "train.rounds": 6, "federation.bind-ids": True, "record.sums": True}
    run("train", tmp_path / "run", values, DeployedGrid(configs, keys=SITES))
    return configs


@given(st.lists(st.binary(max_size=9), max_size=5), st.text(max_size=9))
def test_joined_arrays_part_as_they_were(tensors, kind):
    parcel = joined(Parameters(tensors, kind))
    assert (len(parcel.tensors), parted(parcel)) == (1, Parameters(tensors, kind))


def test_a_parcel_that_was_cut_short_is_refused():
    parcel = joined(Parameters([b"ab", b"cd"], "numpy.ndarray"))
    with pytest.raises(ValueError, match="not as long as stated"):
        parted(Parameters([b"abc"], parcel.tensor_type))


def test_a_request_spends_no_message_on_names_or_curves(tmp_path, nodes):
    objects = []

    def count(config, message, reply):
        objects.extend(len(get_all_nested_objects(part.content)) for part in (message, reply))
        return reply

    grid = DeployedGrid(nodes, keys=SITES, meddle=count)
    forget(tmp_path / "run", clients=("north",), grid=grid)
    leaver = Counter(kind for config, kind in grid.sent if config["client-id"] == "north")
    assert leaver == {"get_properties": 1, "evaluate": 4}  # Before, and after each of three phases.
    assert len(grid.sent) == 3 * 5 + 2 * (4 + 10 + 3)
    assert max(objects) <= 7
    assert receipt(tmp_path / "run", 1)["status"] == "done"


def test_a_bound_node_that_claims_another_id_hears_nothing_of_that_client(tmp_path, nodes):
    heard = []

    def listen(config, message, reply):
        heard.append(str(message.content))
        return reply

    posing = DeployedGrid([nodes[0], nodes[2]], keys=("south", "west"), meddle=listen)
    with pytest.raises(InputError, match="bound an id"):
        forget(tmp_path / "run", clients=("north",), grid=posing)
    assert heard
    assert not any("north" in text for text in heard)
