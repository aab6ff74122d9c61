"""What Retrain gives does not depend on what a forgotten row held."""

import numpy as np
import pytest

from clients.data.blurred_means import blurred
from fugas_app.errors import RunError
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.tensors import read_arrays
from tests.sites import LEAN, write_rows
from tests.support import command, current_model, forget, receipt, run, stopping_at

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
        assert "taken anew" in forget(out, method="retrain", **request_)
    assert content(odd) == content(plain)
    for out in (plain, odd):
        run("train", out, load_manifest(out).settings.flat() | {"train.rounds": 2})
        forget(out, clients=["b"], method="federaser")
    assert load_manifest(odd).form == load_manifest(plain).form
    assert content(odd)[0]["standardise.scale"] == content(plain)[0]["standardise.scale"]
    assert command(capsys, "verify", odd)[0] == 0


def test_a_rejected_retrain_and_other_methods_leave_the_scale_and_say_so(tmp_path):
    out = trained(tmp_path, ODD, {})
    before = load_manifest(out)
    with pytest.raises(RunError, match="not adopted"):
        forget(out, {"train.rate": 1e30, "train.epochs": 9}, clients=["c"], method="retrain")
    forget(out, clients=["c"], method="continue")
    after = load_manifest(out)
    assert (after.form, after.scaling) == (before.form, before.scaling)
    assert any("were taken before this request" in said for said in receipt(out, 2)["limits"])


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
