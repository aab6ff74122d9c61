"""Runs of every kind, with whichever checkout is on the path. Usage: scenario.py FOLDER"""

import sys
from pathlib import Path

import torch

import fugas_app
from tests.support import TINY, forget, run, write_sites

METHODS = "retrain,retrain@rounds=2,continue,fugas,fugas-auto,fugas-paper,fedosd,federaser,pgd"
METHODS += ",fedbu,gdfa,ascent,flip,fugas@positive=augmented,examples.confusion:Confusion"
LEAN = TINY | {"data.test-size": 30, "audit.samples": 0, "recover.rounds": 1}


def main(folder):
    torch.set_num_threads(1)
    run("compare", folder / "all", LEAN | {"methods": METHODS, "return.rounds": 1})
    sampled = {"model": "cnn-small", "data.split": "dirichlet", "train.clients-per-round": 2}
    run("compare", folder / "sampled", LEAN | sampled | {"methods": "federaser,fugas"})
    own = {"data.name": "tests.own_code:pictures", "model": "mlp", "backdoor.plant": False}
    run("compare", folder / "own", LEAN | own | {"methods": "fugas"})

    write_sites(folder / "sites")
    (folder / "sites/list.txt").write_text("r1\nr2\nr3\nr4\n")
    out, values = folder / "federation", {"data.path": str(folder / "sites"), "clients": 4}
    values |= {"train.rate": 0.2, "recover.rounds": 1, "audit.max-accuracy-drop": 1}
    run("train", out, values | {"train.rounds": 3})
    forget(out, lists={"west": "list.txt"}, method="fugas-auto")
    run("train", out, values | {"train.rounds": 5})
    forget(out, classes=["e"], method="federaser")
    forget(out, {"train.rate": 0.1}, clients=["north"], method="retrain")
    print(Path(fugas_app.__file__).parents[1])


main(Path(sys.argv[1]))
