"""Tests the Python functions, and what happens when a user's own code has a bug or is edited."""

import sys
import textwrap

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from torch.utils.data import TensorDataset

import fugas_app
from clients import Objective
from clients.common.errors import InputError
from fugas_app.errors import RunError
from fugas_app.report.curves import Curve, aligned
from fugas_app.report.figure_style import label
from strategies import UnlearningStrategy
from tests.sites import Sites
from tests.support import (
    NARROW,
    NO_CURVES,
    ROOT,
    TINY,
    Recorder,
    command,
    compare,
    forget,
    models_in,
)

METHOD = """
from clients import Objective
from strategies import UnlearningStrategy
import types, torch; W, CFG = torch.tensor(1.0), types.SimpleNamespace(k=1)
SCALE = 1

class Loss(Objective):
    def loss(self, model, batch):
        return -SCALE * super().loss(model, batch)

class Mine(UnlearningStrategy):
    def forget_task(self):
        return self.task("forget", f"{__name__}:Loss", rate=0.001)

    def step(self, updates):
        return CFG.k * float(W) * updates.everyone.mean()
"""
LEAN = TINY | NARROW | NO_CURVES | {"recover.rounds": 0, "audit.relapse-rounds": 0}


def written(folder, old="", new=""):
    (folder / "mine.py").write_text(METHOD.replace(old, new) if old else METHOD)
    sys.modules.pop(str(folder / "mine.py"), None)
    return f"{folder}/mine.py:Mine"


@pytest.fixture(autouse=True)
def _no_stale_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize(
    ("old", "new", "rounds"),
    [
        ("SCALE = 1", "SCALE = 2", 2),
        ("-SCALE *", "-SCALE +", 2),
        ("everyone", "retained", 2),
        ("tensor(1.0)", "tensor(3.0)", 2),
        ("k=1", "k=3", 2),
        ("", "", 0),
    ],
)
@pytest.mark.slow
def test_an_edited_method_runs_again_and_nothing_else_does(tmp_path, old, new, rounds):
    compare(tmp_path / "run", LEAN | {"methods": f"continue,{written(tmp_path)}"})
    before, reporter = models_in(tmp_path / "run"), Recorder()
    compare(
        tmp_path / "run",
        LEAN | {"methods": f"continue,{written(tmp_path, old, new)}"},
        reporter=reporter,
    )
    assert len(reporter.progress) == rounds
    assert len(before.items() - models_in(tmp_path / "run").items()) == bool(rounds)


@pytest.mark.slow
def test_redo_runs_one_method_again(tmp_path):
    values = LEAN | {"methods": "continue,fugas"}
    compare(tmp_path, values | {"seeds": "0,1"})
    rows = compare(tmp_path, values, redo=["fugas"], reporter=(reporter := Recorder()))
    assert reporter.progress == ["seed 0, fugas: unlearn 1/2", "seed 0, fugas: unlearn 2/2"]
    assert [row["seed"] for row in rows if row["method"] == "fugas"] == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [("-SCALE", "1 / 0", 9), ("everyone", "nobody", 16), ("SCALE = 1", "SCALE = unknown", 5)],
)
def test_a_bug_shows_its_file_line_and_traceback(tmp_path, capsys, old, new, line):
    sets = [f"--set={key}={value}" for key, value in LEAN.items()]
    asked = ("--methods", written(tmp_path, old, new), "--out", tmp_path / "run", "--in-process")
    status, _, errors = command(capsys, "compare", *sets, *asked)
    assert status
    assert f'File "{tmp_path}/mine.py", line {line}' in errors
    assert line == 5 or f'mine.py", line {line}' in (tmp_path / "run/fugas.log").read_text()


def test_a_bug_on_a_client_comes_through_flower_and_is_not_retried(tmp_path):
    method = written(tmp_path, "-SCALE", "1 / 0")
    with pytest.raises(RunError, match=r"(?s)ZeroDivisionError at .*mine\.py, line 9.*1 / 0"):
        compare(tmp_path / "simulated", LEAN | {"methods": method})
    sites = Sites.of_tables(tmp_path)
    sites.train()
    grid = sites.grid()
    with pytest.raises(RuntimeError, match=r"mine\.py, line 9"):
        forget(sites.out, clients=["north"], method=method, grid=grid)
    assert [kind for _, kind in grid.sent].count("train") == 3


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.slow
def test_the_functions_take_what_a_function_defines_and_raise_its_bugs(tmp_path):
    calls, broken = [], []

    def data(client_id, seed, num_clients):
        calls.append((client_id, seed, num_clients))
        inputs = torch.randn(60, 4, generator=torch.Generator().manual_seed(int(client_id)))
        return TensorDataset(inputs, (inputs[:, 0] > 0).long())

    class Up(Objective):
        def loss(self, model, batch):
            return -1 / (1 - len(broken)) * super().loss(model, batch)

    class Local(UnlearningStrategy):
        def forget_task(self):
            return self.task("forget", Up, rate=1e-3)

    settings = {"data": {"name": data}, "model": lambda: torch.nn.Linear(4, 2), "clients": 3}
    settings |= {"seeds": [4], "train.rounds": 8, "unlearn.rounds": 1, "recover.rounds": 0}
    assert fugas_app.train(None, settings, tmp_path / "model")["rounds-trained"] == 8
    assert set(calls) == {(client, 4, 3) for client in "012"}
    receipt = fugas_app.forget(tmp_path / "model", clients=[2], method=(Local, {"batch_size": 5}))
    assert (receipt["status"], receipt["forgotten"]["clients"]) == ("done", ["2"])
    assert fugas_app.forget(tmp_path / "model", clients="2")["verdict"] == "retrained"
    assert fugas_app.forget(tmp_path / "model", clients="2") is None
    with pytest.raises(InputError, match="exists only in this process"):
        fugas_app.compare(None, [Local], settings, tmp_path / "on-ray", in_process=False)
    broken.append(True)
    with pytest.raises(ZeroDivisionError):
        fugas_app.compare(None, [Local], settings, tmp_path / "compared")


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "examples/own_method.ipynb", as_version=4)
    check = """
        for rows, request in ((by_class, "class 3"), (by_sample, "30% of client 0")):
            ours = [row for row in rows if row["method"] == best]
            assert [(row["seed"], row["request"]) for row in ours] == [(0, request), (1, request)]
        assert all(row["f_acc"] < 0.5 for row in by_class if row["method"] == best)
        assert ", train " not in open("runs/notebook/samples/fugas.log").read()
    """
    notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(check)))
    blank_figures = "from matplotlib.figure import Figure; Figure.savefig = lambda *_, **__: None"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(blank_figures))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


def test_a_long_label_is_wrapped_and_not_cut():
    text = "examples.confusion:Confusion@rate=0.02@batch-size=16"
    assert label(text).replace("\n", "") == text
    assert max(map(len, label(text).split("\n"))) <= 24


@pytest.mark.usefixtures("blank_figures")
def test_an_edited_model_or_list_is_another_run(tmp_path):
    def model(activation):
        return lambda: torch.nn.Sequential(torch.nn.Linear(4, 3), activation())

    sites = Sites.of_tables(tmp_path / "sites")
    sites.write_list("north", ["00001"])
    settings = LEAN | {"data.path": tmp_path / "sites", "forget-samples": "north=list.txt"}
    fugas_app.compare(
        None, "continue", settings | {"model": model(torch.nn.Tanh)}, tmp_path / "run"
    )
    for how in ({"out": tmp_path / "run"}, {"out": tmp_path / "new", "reuse": tmp_path / "run"}):
        with pytest.raises(InputError, match="code of the model"):
            fugas_app.compare(None, "continue", settings | {"model": model(torch.nn.ELU)}, **how)
    sites.write_list("north", ["00005"])
    with pytest.raises(InputError, match="list of samples"):
        fugas_app.compare(
            None, "continue", settings | {"model": model(torch.nn.Tanh)}, tmp_path / "run"
        )


def test_curves_of_seeds_with_unlike_lengths_are_averaged_stage_by_stage():
    short = [{"stage": "unlearned", "accuracy": 0.8}, {"stage": "recovered", "accuracy": 0.2}]
    course = Curve("", aligned([short, [short[0], *short]]))
    assert course.metric("accuracy") == ([1, 2, 3], [0.8, 0.8, 0.2])
