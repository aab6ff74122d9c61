"""The part of `fugas check` that needs no data: read a site's canaries in a model file."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from clients.common.errors import InputError, quoted
from clients.data.planted.canaries import canary_samples
from clients.data.site_key import SiteKey
from clients.local.model_setup import adapt_to_inputs, site_model
from clients.local.probes.canaries import read_canaries
from clients.local.problems import build_problem
from clients.local.state_dict import load_named
from clients.node import loader_maker
from clients.protocol.instructions import Trace
from clients.protocol.run_setup import Setup
from fugas_app.cli.check_folder import load_folder
from fugas_app.store.export_list import find_export_list
from fugas_app.store.tensors import read_arrays


def require_key(key: SiteKey, known: Sequence[str], file: Path) -> None:
    """Refuse a key that the file does not know, which would read as no trace in any model."""
    if key.name not in known:
        raise InputError(
            f"no site began training {file} with this key, so it cannot read a trace there. If "
            "yours took part, restore the key that it first had."
        )


def load_weights(model: nn.Module, file: Path, setup: Setup) -> None:
    """Put the weights of an exported file, or of its folder, into the model of `setup`."""
    try:
        if listing := find_export_list(file):
            load_folder(model, listing.parent, setup)
        else:
            load_named(model, read_arrays(file)[0])
    except (KeyError, RuntimeError, SafetensorError, ValueError):
        raise InputError(f"{file} does not fit the model {quoted(setup.model)}.") from None


def canaries_in(file: Path, setup: Setup, key: SiteKey) -> Trace:
    """Make the canaries of `key` again, and read how well the model in `file` knows them."""
    assert setup.agreed is not None
    canaries = loader_maker(setup)(canary_samples(key, setup.canaries.count, setup.agreed))
    model = site_model(setup, canaries.device)
    pair = torch.arange(2, device=canaries.device) % setup.canaries.count
    adapt_to_inputs(model, canaries.batch(pair).inputs, setup)
    load_weights(model, file, setup)
    return read_canaries(model, canaries, key, build_problem(setup.agreed))
