"""Runs of every kind, with whichever checkout is on the path. Usage: scenario.py FORMAT FOLDER"""

import gc
import os
import shutil
import sys
from pathlib import Path

import torch

import fugas_app
from tests.support import TINY, forget, run, write_sites

METHODS = "retrain,retrain@rounds=2,continue,fugas,fugas-auto,fugas-paper,fedosd,federaser,pgd"
METHODS += ",fedbu,gdfa,ascent,flip,fugas@positive=augmented,examples.confusion:Confusion"
LEAN = TINY | {"data.train-size": 120, "data.test-size": 30, "audit.samples": 0}
LEAN |= {"recover.rounds": 1}
LEAN |= {f"{phase}.measure-every": 0 for phase in ("train", "unlearn", "recover", "return")}


def format_1(folder):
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


def format_2(folder):
    """A method's models lie below a folder of its name, so that one pattern matches them all."""
    write_sites(folder / "sites")
    (folder / "sites/list.txt").write_text("r1\nr2\nr3\nr4\n")
    values = {"data.path": str(folder / "sites"), "clients": 4, "audit.max-accuracy-drop": 1}
    values |= {"train.rounds": 3, "train.rate": 0.2, "train.batch-size": 64}
    values |= {"unlearn.rounds": 2, "recover.rounds": 1, "audit.relapse-rounds": 0}
    values |= {"train.measure-every": 0, "unlearn.measure-every": 0, "audit.samples": 0}
    compared = {"methods": f"{METHODS},fugas-undo,puf,not,fedquit", "forget": "north"}
    run("compare", folder / "all", values | compared | {"audit.second-retrain": False})

    recipes = {
        "plain": {},
        "decayed": {"train.weight-decay": 0.05},
        "traced": {"tracer.strength": 0.25, "train.momentum": 0.5, "train.schedule": "cosine"},
        "adamw": {"train.optimizer": "adamw", "train.rate": 0.01, "train.clients-per-round": 3},
        "unrecorded": {"record.gigabytes": 0},
    }
    requests = {
        "client": {"clients": ["north"]},
        "samples": {"lists": {"west": "list.txt"}},
        "rare-class": {"classes": ["d"]},
        "common-class": {"classes": ["a"]},
    }
    for name, recipe in recipes.items():
        run("train", trained := folder / name / "trained", values | recipe)
        for kind in requests if name == "plain" else ["client"]:
            out = shutil.copytree(trained, folder / name / "fugas-undo" / kind)
            forget(out, **requests[kind], method="fugas-undo")
            if name == "plain":  # A further request reads the sums that the first one left.
                run("train", out, values | {"train.rounds": 4})
                forget(out, clients=["east"], method="fugas-undo")

    # With two classes the stored head does not fit, so one is drawn, as for most real models.
    # The model's file holds the digest of peft's frozen copy of it, which every site must match.
    inputs = Path(__file__).parents[1] / "format_2"
    (folder / "texts.csv").write_text((inputs / "texts.csv").read_text().replace("pets", "food"))
    text = {"model": str(inputs / "bert"), "data.path": str(folder / "texts.csv"), "clients": 2}
    run("train", folder / "text", text | {"data.text-column": "note", "train.rounds": 1})


SCENARIOS = {"format_1": format_1, "format_2": format_2}

if __name__ == "__main__":
    gc.set_threshold(20_000)
    torch.set_num_threads(1)
    os.fsync = lambda _: None  # Waiting for the disk is slow.
    SCENARIOS[sys.argv[1]](Path(sys.argv[2]))
    print(Path(fugas_app.__file__).parents[1])
