"""Tests that the witness of the histories notices a lie, by planting some in the product."""

import pytest

from fugas_app.audit import doubts
from fugas_app.certificate import outcome
from fugas_app.certificate.holdings import Holdings
from fugas_app.forgettable.app_audit import AppAudit
from fugas_app.jobs import forgetting
from fugas_app.pipeline import honour
from fugas_app.store.manifest import Manifest
from fugas_app.store.purge import erase, purgeable_in
from fugas_app.store.tensors import read_model
from tests.fugas_app.pipeline.drivers import App, Exact, Trained
from tests.fugas_app.pipeline.history import begun
from tests.fugas_app.pipeline.witness import FalseStatementError


def start_from_the_old_model(*arguments, fresh_start=forgetting.fresh_start):
    return fresh_start(*arguments)._replace(weights=read_model(arguments[-1]))


def with_the_first_weights(out, manifest):
    found = purgeable_in(out, manifest)
    return found._replace(files=[*found.files, out / "initial.safetensors"])


def purge_anyway(run):
    erase(run.out, run.manifest, purgeable_in(run.out, run.manifest))
    return []


UNDO = {"method": "fugas-undo"}
LIES = {
    "retrained": (Trained, "plain", (forgetting, "fresh_start", start_from_the_old_model), {}),
    "exact": (Exact, "copies", (doubts, "copies", lambda *_: ()), {}),
    "forgotten": (
        App,
        "plain",
        (AppAudit, "verdict", lambda *_: doubts.Verdict("forgotten", "It is gone.")),
        UNDO | {"mood": "stays"},
    ),
    "utility is left out": (App, "plain", (AppAudit, "harm", lambda *_: None), {"mood": "harms"}),
    "first weights": (App, "plain", (honour, "purgeable_in", with_the_first_weights), {}),
    "purged by itself": (App, "plain", (honour, "_purge_if_due", purge_anyway), {"keep_old": True}),
    "did not purge": (App, "plain", (honour, "_purge_if_due", lambda _: []), {}),
    "status: forgotten": (
        App,
        "plain",
        (Manifest, "proven", lambda manifest, **_: manifest.forgotten()),
        UNDO | {"mood": "faint"},
    ),
    "models-gone": (Exact, "plain", (Holdings, "_has_models", lambda _: False), {"keep_old": True}),
    "names": (Exact, "plain", (outcome, "_subject", lambda _: '"north", like "west"'), {}),
}
"""By the code of the false statement: the backend, its world, the patch, and the request."""


@pytest.mark.parametrize("code", LIES)
def test_a_planted_lie_is_noticed(trained, monkeypatch, code):
    kind, world, patch, request = LIES[code]
    with begun(kind, world, trained) as history:
        monkeypatch.setattr(*patch)
        with pytest.raises(FalseStatementError) as raised:
            history.forget_sites(["north"], **request)
    assert raised.value.code == code
