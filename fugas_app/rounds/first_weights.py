"""Find out whether a run's first weights can have seen the sites' data."""

from contextlib import suppress
from pathlib import Path

from clients.common.references import is_reference
from fugas_app.audit.doubts import is_from_a_folder, on_the_word
from fugas_app.audit.findings import Finding, finding
from fugas_app.settings.keys import Settings
from fugas_app.store.manifest import Manifest


def hub_revision(settings: Settings) -> str | None:
    """Name the commit of a hub model that this machine's cache holds, and so loads."""
    if not settings.is_pretrained or is_from_a_folder(settings):
        return None
    from huggingface_hub import try_to_load_from_cache

    kind, _, name = settings.model.partition(":")
    repository = f"timm/{name}" if kind == "timm" and "/" not in name else name
    for file in ("config.json", "model.safetensors"):
        with suppress(ValueError):  # It is no name on the hub.
            if isinstance(found := try_to_load_from_cache(repository, file), str):
                return Path(found).parent.name
    return None


def _loads_weights(manifest: Manifest) -> bool:
    """Whether the user's function gives some weights that two seeds agree on, and no rule set."""
    from torch.nn.parameter import is_lazy

    from clients.local.model_setup import seeded_model

    settings = manifest.settings
    one, other = (
        seeded_model(settings.model, manifest.form, settings.finetune, settings.data, seed)
        for seed in (0, 1)
    )
    learnt = {name for name, _ in one.named_parameters()}
    theirs = other.state_dict()
    for name, value in one.state_dict().items():
        if is_lazy(value) or not (name in learnt or ".running_" in f".{name}"):
            continue
        # Constants, and such patterns as the identity, have two values at most.
        spread = (value - value.mean()).norm() if len(value.unique()) > 2 else 0
        if (value - theirs[name]).norm() < 0.01 * spread:
            return True
    return False


def origin_of(manifest: Manifest) -> Finding | None:
    """Say what a run's model began from, or return None if all of it was drawn from the seed."""
    settings = manifest.settings
    if settings.is_pretrained and not settings.weights:
        if manifest.base_revision and manifest.base_revision == hub_revision(settings):
            name = settings.model.partition(":")[2]
            return finding("base-model", name=name, revision=manifest.base_revision)
        return on_the_word(settings)
    if settings.weights or (is_reference(settings.model) and _loads_weights(manifest)):
        return on_the_word(settings)
    return None
