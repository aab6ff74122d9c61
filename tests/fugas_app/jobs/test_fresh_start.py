"""What a retraining gives does not depend on the forgotten data, or on the old model."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from clients.common.errors import InputError
from clients.data.blurred_means import blurred
from clients.protocol.instructions import Tally
from fugas_app.errors import RunError
from fugas_app.store.export import split_statement
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.phase import PhaseFolder
from fugas_app.store.tensors import read_arrays
from tests.certificates import issued
from tests.sites import LEAN, read_rows, write_rows
from tests.support import command, current_model, findings, forget, receipt, run, stopping_at

PLAIN = {"id": "gone", "code": "p", "dose": "1.5", "x": "0.1", "label": 0}
ODD = {"id": "gone", "code": "rare", "dose": "90000", "x": "-400", "label": 1}


def trained(folder, row, settings):
    for seed, site in enumerate("abc"):
        rng = np.random.default_rng(seed)
        rows = [
            {"id": f"{site}{n}", "code": "pq"[n % 2], "dose": f"{x + 5:.2f}" if n % 5 else ""}
            | {"x": f"{x:.3f}", "label": int(x > 0)}
            for n, x in enumerate(rng.normal(size=30))
        ]
        write_rows(folder / f"sites/{site}.csv", [*rows, row] if site == "c" else rows)
    (folder / "sites/list.txt").write_text("gone")
    run("train", folder / "run", LEAN | settings | {"data.path": str(folder / "sites")})
    return folder / "run"


def content(out):
    """All that an export holds, but for the keyed digests that only a site can test."""
    arrays, facts = read_arrays(current_model(out))
    facts.get("tracer", {}).pop("seals", None)
    return {name: array.tobytes() for name, array in arrays.items()}, facts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "request_"),
    [
        ({"tracer.strength": 0.25}, {"lists": {"c": "list.txt"}}),
        ({"canaries.count": 4}, {"clients": ["c"]}),
    ],
)
def test_retrain_is_the_same_whatever_the_forgotten_row_held(tmp_path, capsys, settings, request_):
    plain, odd = trained(tmp_path / "a", PLAIN, settings), trained(tmp_path / "b", ODD, settings)
    assert load_manifest(odd).scaling != load_manifest(plain).scaling
    with pytest.raises(KeyboardInterrupt):
        forget(odd, method="retrain", reporter=stopping_at("unlearn 1/1"), **request_)
    for out in (plain, odd):
        forget(out, method="retrain", **request_)
        assert not {"column-kinds", "column-scales"} & findings(out, 1).keys()
    assert content(odd) == content(plain)
    for out in (plain, odd):
        run("train", out, load_manifest(out).settings.flat() | {"train.rounds": 2})
        forget(out, clients=["b"], method="federaser")
    assert load_manifest(odd).form == load_manifest(plain).form
    assert content(odd)[0]["standardise.scale"] == content(plain)[0]["standardise.scale"]
    assert command(capsys, "verify", odd)[0] == 0


def staying(seed, ids):
    """No cell is missing, "smokes" is yes or no, and "note" is empty."""
    rng = np.random.default_rng(seed)
    return [
        ({"id": f"{seed}-{n}"} if ids else {})
        | {"x": f"{x:.3f}", "ward": "pq"[n % 2], "smokes": ("yes", "no")[n % 3 == 0], "note": ""}
        | {"label": "ab"[int(x > 0)]}
        for n, x in enumerate(rng.normal(size=30))
    ]


FORGOTTEN_ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "x": st.just("") | st.floats(-1e4, 1e4).map("{:.4f}".format),
            "ward": st.sampled_from(
                ["p", "", *(f"ward {letter}" for letter in "abcdefghijklmnopqrst")]
            ),
            "smokes": st.sampled_from(["yes", "no", "sometimes", ""]),
            "note": st.sampled_from(["", "urgent"]),
            "label": st.sampled_from(["a", "b", "0", "aa", "huntington"]),
        }
    ),
    min_size=1,
    max_size=25,
)


def after_forgetting(folder, rows, whole_site, method, changes):
    """Train with these rows among site c's, forget them or all of c, and return the model."""
    ids = not whole_site or len(rows) % 2 == 0
    mixed = staying(2, ids)
    for number, row in enumerate(rows):
        mixed.insert(7 * number % len(mixed), ({"id": f"gone-{number}"} if ids else {}) | row)
    sites = {"a": staying(0, True), "b": staying(1, True), "c": mixed, "d": staying(3, True)}
    for site, own in sites.items():
        write_rows(folder / f"sites/{site}.csv", own)
    (folder / "sites/list.txt").write_text("\n".join(f"gone-{n}" for n in range(len(rows))))
    values = LEAN | {"data.path": str(folder / "sites"), "train.rounds": 4, "train.batch-size": 4}
    run(
        "train",
        out := folder / "run",
        values | {"clients": 4, "train.clients-per-round": 2} | changes,
    )
    # A goal that any model meets, so that both worlds stop at the same stage.
    manifest = load_manifest(out)
    manifest.utility.tallies = {"a": Tally(keep={"a": (0, 9)})}
    manifest.save(out)
    forget(
        out, method=method, **({"clients": ["c"]} if whole_site else {"lists": {"c": "list.txt"}})
    )
    return out


@pytest.mark.slow
@pytest.mark.parametrize("whole_site", [True, False])
@pytest.mark.parametrize(
    ("method", "changes"),
    [("fast-retrain", {"canaries.count": 4}), ("retrain", {"tracer.strength": 0.25})],
)
def test_no_change_to_the_forgotten_data_changes_the_new_model(
    tmp_path_factory, whole_site, method, changes
):
    plain = {"x": "0.5000", "ward": "p", "smokes": "no", "note": "", "label": "a"}
    usual = after_forgetting(tmp_path_factory.mktemp("usual"), [plain], whole_site, method, changes)
    assert load_manifest(usual).form.classes == ("a", "b")

    @settings(max_examples=6, phases=[Phase.generate])  # Shrinking a failure would take minutes.
    @given(FORGOTTEN_ROWS)
    def is_the_same(rows):
        out = after_forgetting(tmp_path_factory.mktemp("other"), rows, whole_site, method, changes)
        (arrays, facts), expected = content(out), content(usual)
        assert facts == expected[1]
        assert [name for name in arrays if arrays[name] != expected[0][name]] == []

    is_the_same()


RARE = {"x": "", "ward": "p", "smokes": "sometimes", "note": "urgent", "label": "huntington"}


@pytest.mark.parametrize("whole_site", [True, False])
def test_life_goes_on_with_rows_in_the_files_that_the_new_model_has_no_place_for(
    tmp_path, capsys, whole_site
):
    traced = {"tracer.strength": 0.25}
    out = after_forgetting(tmp_path, [RARE] * 8, whole_site, "fast-retrain", traced)
    first = read_arrays(out / "initial.safetensors")[0]
    assert len(first["head.bias"]) == 3
    assert not {"column-kinds", "column-scales"} & issued(out, 1).codes.keys()
    assert command(capsys, "purge", out, "--yes")[0] == 0
    assert [file.parent.name for file in out.rglob("initial.safetensors")] == ["request-1"]
    run("train", out, load_manifest(out).settings.flat() | {"train.rounds": 5})
    forget(out, clients=["d"], method="federaser")
    for words in (["verify", out], ["export", out, file := tmp_path / "model.safetensors"]):
        assert command(capsys, *words)[0] == 0
    assert b"huntington" not in file.read_bytes()
    assert command(capsys, "check", file, "--run", out, "--client", "c")[0] == 0
    (out / "request-1/initial.safetensors").unlink()
    assert command(capsys, "verify", out)[0] == 1


@pytest.mark.parametrize("cell", ["x", "smokes", "label"])
def test_a_new_row_that_the_new_model_has_no_place_for_is_not_trained_on(tmp_path, cell):
    out = after_forgetting(tmp_path, [RARE] * 8, False, "retrain", {})
    rows = read_rows(tmp_path / "sites/c.csv")
    new = staying(9, True)[0] | {cell: "7" if cell == "x" else RARE[cell]}
    write_rows(tmp_path / "sites/c.csv", [*rows, new])
    values = {"train.rounds": 5, "train.clients-per-round": ""}
    run("train", out, load_manifest(out).settings.flat() | values)
    (row,) = PhaseFolder(out / "training-2").rows()
    assert list(row.get("missing", ())) == ([] if cell == "x" else ["c"])


def test_each_request_draws_its_own_first_weights(tmp_path):
    out = trained(tmp_path, PLAIN, {})
    for client in "cb":
        forget(out, clients=[client], method="retrain")
    firsts = [read_arrays(file)[0]["hidden2.weight"] for file in out.rglob("initial.safetensors")]
    assert len(firsts) == 3
    assert np.abs(np.corrcoef([first.ravel() for first in firsts]) - np.eye(3)).max() < 0.05


def test_a_forgotten_class_leaves_the_outputs_and_can_be_named_again(tmp_path):
    out = trained(tmp_path, PLAIN, {})
    forget(out, classes=["0"], method="retrain")
    assert load_manifest(out).form.classes == ("1", "(none)")
    forget(out, classes=["0"], method="retrain")
    assert len(load_manifest(out).ledger) == 1
    run("train", out, load_manifest(out).settings.flat() | {"train.rounds": 2})
    assert "missing" not in PhaseFolder(out / "training-2").rows()[0]


def three_outputs(input_shape):
    return torch.nn.Linear(input_shape[0], 3)


def frozen_features(input_shape, num_classes):
    head, features = torch.nn.Linear(8, num_classes), torch.nn.Linear(input_shape[0], 8)
    return torch.nn.Sequential(features.requires_grad_(False), head)


def test_a_label_that_the_model_cannot_give_is_never_scored_as_right(tmp_path):
    out = after_forgetting(tmp_path, [RARE] * 8, False, "retrain", {"audit.samples": 100})
    before, after = receipt(out, 1)["audit"]
    assert "forget_accuracy" in before.keys() - after.keys()
    assert "huntington" not in load_manifest(out).utility.model_dump_json()


def test_a_class_cannot_be_named_by_its_place_once_the_places_may_have_moved(tmp_path):
    out = after_forgetting(tmp_path, [RARE | {"label": "aa"}] * 8, True, "retrain", {})
    with pytest.raises(InputError, match="--class 1"):
        forget(out, classes=["1"], method="retrain")
    assert not load_manifest(out).requested().classes


@pytest.mark.parametrize(
    "own", [{"model": f"{__name__}:three_outputs"}, {"data.classes": "a,b,huntington"}]
)
def test_classes_that_the_code_or_the_settings_fix_stay_and_the_certificate_says_so(tmp_path, own):
    out = after_forgetting(tmp_path, [RARE] * 8, True, "fast-retrain", own)
    assert load_manifest(out).form.classes == ("a", "b", "huntington")
    assert "column-kinds" in issued(out, 1).codes


def test_frozen_weights_are_built_anew_for_the_new_inputs(tmp_path, capsys):
    own = {"model": f"{__name__}:frozen_features"}
    exports = []
    for name, row in {"rare": RARE, "plain": RARE | staying(9, False)[0]}.items():
        out = after_forgetting(tmp_path / name, [row] * 8, True, "fast-retrain", own)
        assert (out / "request-1/frozen.safetensors").exists() == (name == "rare")
        file = tmp_path / f"{name}.safetensors"
        for words in (["purge", out, "--yes"], ["verify", out], ["export", out, file]):
            assert command(capsys, *words)[0] == 0
        assert issued(out, 1).certifies(file)
        run("train", out, load_manifest(out).settings.flat() | {"train.rounds": 5})
        exports.append(split_statement(file)[0])
    assert exports[0] == exports[1]


def test_a_row_that_changed_how_the_others_are_held_out_is_owned_up_to(tmp_path):
    out = trained(tmp_path, PLAIN | {"id": ""}, {})
    (tmp_path / "sites/list.txt").write_text("x\n0.1")
    forget(out, lists={"c": "list.txt"}, method="retrain")
    assert "shaped-totals" in issued(out, 1).codes
    assert receipt(out, 1)["verdict"] == "inconclusive"


def test_a_rejected_retrain_and_other_methods_leave_the_scale_and_say_so(tmp_path):
    out = trained(tmp_path, ODD, {})
    before = load_manifest(out)
    with pytest.raises(RunError, match="not adopted"):
        forget(out, {"train.rate": 1e30, "train.epochs": 9}, clients=["c"], method="retrain")
    forget(out, clients=["c"], method="continue")
    after = load_manifest(out)
    assert (after.form, after.scaling) == (before.form, before.scaling)
    assert "column-scales" in findings(out, 2)


def test_the_means_that_a_site_sends_again_do_not_give_away_the_row_that_left():
    values = np.random.default_rng(0).normal(50, 10, (200, 100))

    def means(rows):
        return tuple(zip(rows.mean(axis=0), np.square(rows).mean(axis=0), strict=True))

    def error(again):
        row = 200 * np.array(means(values))[:, 0] - 199 * np.array(again)[:, 0]
        return np.median(np.abs(row - values[0]))

    assert error(means(values[1:])) < 1e-9
    sent = blurred(means(values[1:]))
    assert error(sent) > 30
    np.testing.assert_allclose(sent, means(values[1:]), rtol=0.05)
    assert blurred(((3, 9), (0, 0))) == ((3, 9), (0, 0))
