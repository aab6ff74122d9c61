"""The FUGAS paper's protocol: its repeated poison, and its figures beside a run's own."""

import numpy as np
import pytest

from clients import Objective
from clients.common.errors import InputError
from fugas_app.audit.paper_figures import printed_figures
from fugas_app.report.results import lines_of, read_results, summary_table
from fugas_app.settings.loading import build_settings, preset_names
from fugas_app.settings.methods import resolve_all
from fugas_app.store.phase import SeedFolder
from strategies import FedBu
from tests.support import NO_CURVES, TINY, Recorder, compare, run

POISON = {"backdoor.pattern": "grey", "backdoor.size": 7, "backdoor.share": 1}
POISON |= {"backdoor.repeats": 5, "backdoor.target": "0"}
SHORT = TINY | NO_CURVES | POISON | {"train.rounds": 1, "unlearn.rounds": 1, "recover.rounds": 0}
SHORT |= {"audit.second-retrain": False, "audit.relapse-rounds": 0}


def test_repeats_multiply_the_leavers_steps_and_weight_but_not_the_audits_samples(tmp_path):
    tmp_path, once_out = tmp_path / "five", tmp_path / "once"
    rows = compare(tmp_path, SHORT | {"methods": "retrain"})
    processed = [row["samples_processed"] for row in rows.values()]
    assert processed == [(5 + 2) * 80, 2 * 80]
    assert len(SeedFolder(tmp_path, 0).original.scores().arrays["member_groups"]) == 80
    # Another client has a seventh of the weight beside five copies, and a third beside one.
    once = compare(once_out, SHORT | {"methods": "retrain", "backdoor.repeats": 1})
    assert once["retrain", "unlearned"]["accuracy"] == rows["retrain", "unlearned"]["accuracy"]
    sums = [SeedFolder(out, 0).pretraining.sums()["1"] for out in (tmp_path, once_out)]
    np.testing.assert_allclose(7 * sums[0].vector, 3 * sums[1].vector, atol=1e-6)
    run("compare", tmp_path, SHORT | {"methods": "retrain"}, reporter=(reporter := Recorder()))
    assert not reporter.progress


def test_a_federation_refuses_repeats(tmp_path):
    with pytest.raises(InputError, match=r"backdoor\.repeats"):
        run("train", tmp_path, SHORT | {"backdoor.plant": True})


class Watching(Objective):
    seen = []

    def prepare(self, work):
        self.seen += [next(part.in_order(400)) for part in (work.samples, work.kept)]


class WatchedFedBu(FedBu):
    def forget_task(self):
        return self.task("forget", Watching, reveal_poison=super().forget_task().reveal_poison)


def test_fedbu_rehearses_the_originals_if_every_sample_is_poisoned(tmp_path):
    compare(tmp_path, SHORT | {"methods": f"{__name__}:WatchedFedBu"})
    poisoned, kept = Watching.seen[-2:]
    assert (len(poisoned.labels.unique()), len(kept.labels.unique())) == (1, 10)
    changed = (poisoned.inputs != kept.inputs).any(dim=0)[0]
    assert changed[2:9, 2:9].all()
    assert changed.sum() == 49


@pytest.mark.parametrize(
    ("changes", "method", "stage", "expected"),
    [
        ({}, "fugas-paper", "unlearned", {"paper_accuracy": 0.686, "paper_asr": 0.006}),
        ({}, "retrain", "unlearned", {"paper_accuracy": 0.7}),
        ({}, "continue", "unlearned", {}),
        ({}, "fugas-paper", "recovered", {"paper_accuracy": 0.703}),
        ({"beside-paper": False}, "retrain", "unlearned", {}),
        ({"data.name": "digits"}, "retrain", "unlearned", {}),
        ({"data.name": "cifar100"}, "fedosd", "recovered", {}),
        ({"then": "client:1"}, "retrain", "unlearned", {}),
        ({"forget": "0,1,2"}, "retrain", "unlearned", {}),
        (
            {"forget": "0,1", "data.split": "dirichlet"},
            *("fugas-paper", "unlearned", {"paper_accuracy": 0.462, "paper_asr": 0.013}),
        ),
        (
            {"data.split": "overlap"},
            *("federaser", "unlearned", {"paper_f_acc": 0, "paper_c_acc": 0, "paper_r_acc": 0.601}),
        ),
    ],
)
def test_a_row_gets_the_papers_figures_for_its_own_setting(changes, method, stage, expected):
    assert printed_figures(build_settings("paper-small", changes), method, stage) == expected


def test_the_table_sets_the_papers_figures_beside_the_runs(tmp_path):
    rng = np.random.default_rng(0)
    images = {"x_train": rng.integers(256, size=(90, 16, 16, 3), dtype=np.uint8)}
    np.savez(file := tmp_path / "images.npz", **images, y_train=np.arange(90) % 3)
    values = {"preset": "paper-small", "data.path": str(file), "clients": 3, "train.rounds": 1}
    values |= {"data.train-size": "", "data.test-size": "", "unlearn.rounds": 1, "seeds": "0,1"}
    run("compare", out := tmp_path / "run", values | {"methods": "fugas-paper,continue"})
    heading, *rows = summary_table(lines_of(read_results(out)))
    assert [row[heading.index("Paper: acc.")] for row in rows] == ["0.539", "0.686", ""]


@pytest.mark.parametrize("preset", [name for name in preset_names() if name.startswith("paper-")])
def test_each_preset_has_the_controls_that_the_paper_lacks(preset):
    settings = build_settings(preset, {})
    labels = {method.label for method in resolve_all(settings.methods, settings)}
    assert {"retrain", "fugas-paper", "continue", "fugas-undo"} <= labels
