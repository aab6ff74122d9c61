"""The figures that the FUGAS paper prints, to set beside a run's own."""

import tomllib
from functools import cache
from typing import Any

from fugas_app.settings.keys import Settings
from fugas_app.settings.loading import PRESETS

PREFIX = "paper_"
COLUMNS = ("paper_accuracy", "paper_asr", "paper_f_acc", "paper_c_acc", "paper_r_acc")

NOTE = (
    "The paper's figures are those of its own protocol at full size, whatever size, attack and "
    "options this run has."
)


@cache
def _printed() -> dict[str, Any]:
    return tomllib.loads((PRESETS / "published/fugas-paper.toml").read_text(encoding="utf-8"))


def printed_figures(settings: Settings, method: str, stage: str) -> dict[str, float]:
    """Look up the paper's figures for one row of a comparison, as far as we have them."""
    if (
        not settings.beside_paper
        or settings.forget_classes + settings.forget_samples + settings.then
    ):
        return {}
    found = _printed()
    for key in (settings.data.name, settings.data.split, str(len(settings.forget)), stage, method):
        found = found.get(key, {})
    return {PREFIX + column: figure for column, figure in found.items()}
