"""Tests the hooks that a user's own method can use, and that shared code names no method."""

import ast

import numpy as np
import pytest
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server
from safetensors.numpy import load_file

from fugas_app.store.phase import PhaseFolder, SeedFolder
from strategies import METHODS, Continue, DivergedError, Plan, RoundError
from tests.grids import SimulatedGrid
from tests.strategies.scripted_clients import Bench
from tests.support import ROOT, TINY, compare

ONE_ROUND = TINY | {"unlearn.rounds": 1, "recover.rounds": 0, "audit.relapse-rounds": 0}


def editing(change):
    class Editing(Continue):
        def edit_layers(self, layers):
            return change(layers)

    start = [np.ones(2), np.ones(1)]
    plan = Plan(layers=("weight", "bias"))
    strategy = Editing(["f"], plan=plan, initial_parameters=ndarrays_to_parameters(start))
    return Bench(strategy, start, {"f": 1, "r": 1})


def test_an_outside_method_edits_a_named_layer_in_a_round_with_no_client(tmp_path):
    grid, label = SimulatedGrid(3), "tests.own_code:NegateHead"
    rows = compare(tmp_path, ONE_ROUND | {"methods": label}, grid=grid)
    folder = SeedFolder(tmp_path, 0)
    before = load_file(folder.original.model)
    after = load_file(PhaseFolder(folder.method(label) / "unlearned").model)
    np.testing.assert_equal(after, before | {"head.weight": -before["head.weight"]})
    assert [kind for _, kind in grid.sent].count("train") == 3 * 3  # Only the pretraining's.
    assert rows[label, "unlearned"]["bytes_sent"] == 0


def test_an_edit_holds_under_flowers_stock_server():
    bench = editing(lambda layers: {"bias": 2 * layers["bias"]})
    server = Server(client_manager=bench.manager, strategy=bench.strategy)
    bench.strategy.configure_evaluate = lambda **_: []
    server.fit(num_rounds=2, timeout=None)
    np.testing.assert_equal(parameters_to_ndarrays(server.parameters), [[1, 1], [4]])
    assert parameters_to_ndarrays(bench.strategy.initialize_parameters(None))[1] == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weigth": np.ones(2)}, RoundError, 'Did you mean "weight"'),
        ({"weight": np.ones(3)}, RoundError, r"shape \(3,\), not \(2,\)"),
        ({"bias": np.full(1, np.nan)}, DivergedError, "NaN"),
    ],
)
def test_an_edit_that_does_not_fit_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        editing(lambda _: changes).play(None)


def test_reference_models_reach_the_objective_by_name(tmp_path):
    compare(tmp_path, ONE_ROUND | {"methods": (label := "tests.own_code:TwoReferences")})
    model = PhaseFolder(SeedFolder(tmp_path, 0).method(label) / "unlearned").model
    np.testing.assert_allclose(load_file(model)["head.bias"], 3, rtol=1e-5)


def test_no_shared_code_imports_or_names_a_method():
    homes = {place.partition(":")[0] for place in METHODS.values()} - {"strategies.core.fedavg"}
    # These are also the product's name, an objective's, an augmentation's, and an English word.
    names = METHODS.keys() - {"fugas", "ascent", "flip", "not"}
    found = []
    for folder in ("fugas_app", "clients", "strategies/core"):
        for file in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                text = str(node.value) if isinstance(node, ast.Constant) else ""
                named = text in names or any(f"--method {name}" in text for name in METHODS)
                if named or (isinstance(node, ast.ImportFrom) and node.module in homes):
                    found.append(f"{file}:{node.lineno}")
    assert found == []
