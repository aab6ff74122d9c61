"""Short runs on the models and data of tests/user_models.py."""

from fugas_app.store.phase import PhaseFolder
from tests.support import NO_CURVES, Recorder, run

LEAN = {"clients": 3, "train.rounds": 5, "train.optimizer": "adamw", "train.rate": 0.03}
LEAN |= {"train.batch-size": 16, "unlearn.rounds": 1, "recover.rounds": 0}
LEAN |= {"audit.relapse-rounds": 0, "audit.max-accuracy-drop": 1, "backdoor.plant": False}
LEAN |= NO_CURVES | {"record.sums": True}


def settings_for(model="plain", data="points"):
    source = (
        {"data.path": str(data)} if "/" in str(data) else {"data.name": f"tests.user_models:{data}"}
    )
    return LEAN | source | {"model": model if model == "auto" else f"tests.user_models:{model}"}


def trained_accuracy(out, values):
    run("train", out, values, reporter=(reporter := Recorder()))
    return PhaseFolder(out / "training-1").rows()[-1]["accuracy"], reporter.warnings
