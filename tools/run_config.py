"""Write the list of setting keys in pyproject.toml, since Flower accepts only the keys there.

Run `python -m tools.run_config` after you add or remove a setting.
"""

from pathlib import Path

from fugas_app.settings.loading import build_settings

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
_TABLE = "[tool.flwr.app.config]\n"
_FOR_PLAIN_FLWR_RUN = {"preset": "quickstart", "out": "runs/flwr"}


def render() -> str:
    """Return the text of pyproject.toml, with its last table made from the settings' models."""
    before, _ = PYPROJECT.read_text(encoding="utf-8").split(_TABLE)
    keys = build_settings(None, {}).flat()
    return before + _TABLE + "".join(f'{k} = "{_FOR_PLAIN_FLWR_RUN.get(k, "")}"\n' for k in keys)


if __name__ == "__main__":
    PYPROJECT.write_text(render(), encoding="utf-8")
