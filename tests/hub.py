"""A Hugging Face cache of a test's own, so that a tiny model can pass for one from the hub."""

from contextlib import contextmanager

import pytest


@contextmanager
def own_hub(cache):
    """Yields a function that makes a revision the latest of a model, and returns its folder."""
    from huggingface_hub import constants

    def snapshot(name, revision):
        repository = cache / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(revision)
        return repository / "snapshots" / revision

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        yield snapshot
