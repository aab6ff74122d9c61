"""`fugas check`: a site reads its own trace in a model file, with no server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from clients.common.errors import InputError, quoted
from clients.common.references import is_reference
from clients.data.planted.canaries import canary_samples
from clients.data.readers.folders import site_entries
from clients.data.site import Site
from clients.data.site_key import SiteKey
from clients.handshake import answer_handshake
from clients.local.image_classifier import ImageClassifier
from clients.local.image_models import load_image_network
from clients.local.model_setup import adapt_to_inputs, site_model
from clients.local.probes.canaries import read_canaries
from clients.local.problems import build_problem
from clients.local.state_dict import load_named
from clients.node import build_learner, loader_maker
from clients.node_config import NodeConfig
from clients.protocol.canaries import CanarySettings
from clients.protocol.data_settings import DataSettings, FinetuneSettings
from clients.protocol.instructions import MeasureOrder, Removal, Scope, Trace
from clients.protocol.inventory import SampleList
from clients.protocol.run_setup import KeyFingerprint, Setup, TracerSettings
from clients.protocol.schema import Schema
from fugas_app import terminal
from fugas_app.audit.probes.tracer import alarm_among, p_value, z_of
from fugas_app.errors import RunError
from fugas_app.settings.name_checks import class_named, require_clients, spelt_as_in
from fugas_app.store.export import card_in, find_export_list
from fugas_app.store.manifest_file import load_manifest
from fugas_app.store.tensors import read_arrays, read_facts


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


_ADAPTER = "adapter_model.safetensors"


def card_of_folder(listing: Path) -> dict[str, Any]:
    """Describe the folder's model as it is there: the head's gain, and LoRA, may be merged in."""
    card, folder = card_in(listing), listing.parent.absolute()
    changes: dict[str, Any] = {"head_gain": 1}
    if not (folder / _ADAPTER).exists():
        changes["mode"] = "full"
        card["model"] = f"{card['model'].partition(':')[0]}:{folder}"
    finetune = FinetuneSettings(**card.get("finetune", {})).model_copy(update=changes)
    return card | {"finetune": finetune.model_dump()}


def load_folder(model: nn.Module, folder: Path, setup: Setup) -> None:
    """Give a model that was built by `card_of_folder` all of the folder's weights."""
    network: Any = model.network
    if (folder / _ADAPTER).exists():
        import peft

        weights = load_file(folder / _ADAPTER)
        # peft would pass over a layer that the file lacks, and leave it as it was drawn.
        expected = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        if weights.keys() != expected.keys():
            raise KeyError("the adapter has other layers")
        peft.set_peft_model_state_dict(network, weights)
    elif isinstance(model, ImageClassifier):  # It was built with a new head.
        assert setup.agreed is not None
        size = setup.finetune.image_size
        stored = load_image_network(setup.model, len(setup.agreed.classes), size)
        network.load_state_dict(stored.network.state_dict())


_SEARCHED = 4096
"""How many samples are searched for those that the key's fingerprint noted. Samples that were added
later can rank ahead of them."""


@dataclass(frozen=True)
class CheckedData:
    """Whose data to look for, and which part of it."""

    data: str | None = None
    key: Path | None = None
    client: str | None = None
    run: Path | None = None
    classes: tuple[str, ...] = ()
    samples: Path | None = None
    task: str | None = None


def _described(
    file: Path, model: str | None, task: str | None
) -> tuple[Setup, list[KeyFingerprint]]:
    facts: dict[str, Any] = {}
    try:
        listing = find_export_list(file)
        facts = card_of_folder(listing) if listing else read_facts(file)
        form = Schema(**{name: facts[name] for name in Schema.model_fields if name in facts})
        tracer, stored = facts.get("tracer"), str(facts["model"])
        made_up = facts.get("canaries", {"count": 0, "keys": []})
        canaries, settings = CanarySettings(count=made_up["count"]), TracerSettings()
        data = DataSettings(mean=facts["mean"], std=facts["std"])
        fingerprints = [KeyFingerprint(key=name, witnesses=()) for name in made_up["keys"]]
        if tracer:
            data, settings = DataSettings(**tracer["data"]), TracerSettings(**tracer["settings"])
            fingerprints = [KeyFingerprint(**fingerprint) for fingerprint in tracer["seals"]]
    except (KeyError, TypeError, ValueError):
        if isinstance(facts, dict) and "own-app" in facts:
            raise InputError(f"{file} is from your own app. Use that app's audit hook.") from None
        state = "is not a model that fugas export wrote" if file.exists() else "does not exist"
        raise InputError(f"{file} {state}.") from None
    if listing and model:
        raise InputError(f"{file} is in a folder that describes its own model. Leave out --model.")
    if "frozen" in facts:
        raise InputError(
            f"{file} lacks the frozen weights. Check the file that fugas export writes."
        )
    if not (tracer or canaries.count):
        raise InputError(
            f"{file} was trained without a tracer and without canaries, so there is no trace to "
            "read."
        )
    if model is None and is_reference(stored):
        raise InputError(
            f"{file} names the model {quoted(stored)}, and code is never loaded on a file's word. "
            "If that is your model, give it as --model."
        )
    if is_reference(form.task) and task != form.task:
        raise InputError(
            f"{file} names the task {quoted(form.task)}, and code is never loaded on a file's "
            "word. If that is your task, give it as --task."
        )
    setup = Setup(
        seed=0,
        task=form.task,
        data=data,
        model=model or stored,
        device="auto",
        agreed=form,
        tracer=settings,
    )
    finetune = FinetuneSettings(**facts.get("finetune", {}))
    return setup.model_copy(update={"finetune": finetune, "canaries": canaries}), fingerprints


def _node_config_for(subject: CheckedData, setup: Setup) -> tuple[NodeConfig, Setup]:
    if subject.run is None and subject.data and subject.key:
        SiteKey.read(subject.key)  # A key that is missing must not be created here.
        return NodeConfig(subject.client or "site", subject.data, key_file=str(subject.key)), setup
    if subject.run is None or subject.client is None or subject.data or subject.key:
        raise InputError("give --data and --key; or, for a simulated client, --run and --client.")
    manifest = load_manifest(subject.run, "federation")
    client = spelt_as_in(subject.client, manifest.clients)
    require_clients([client], list(manifest.clients), keep_one=False)
    simulated = manifest.setup(manifest.settings, len(manifest.clients))
    source = site_entries(simulated.data).get(client)
    if source is None and not client.isdecimal():
        raise InputError(f"the data of client {quoted(client)} is not in {subject.run}.")
    place = 0 if source else int(client)
    path = None if source is None else str(source)
    node_config = NodeConfig(
        client, path, place, len(manifest.clients), None, True, manifest.secret_keys
    )
    data = simulated.data.model_copy(update={"augment": setup.data.augment})
    return node_config, setup.model_copy(update={"seed": simulated.seed, "data": data})


def _list_file(name: Path, node_config: NodeConfig, setup: Setup) -> Path:
    """Find a list of samples where a request would, or else in the working folder."""
    at_site, here = node_config.locate(str(name), setup.data).absolute(), name.absolute()
    if not at_site.is_file():
        return here if here.is_file() else at_site
    if here.is_file() and here.read_bytes() != at_site.read_bytes():
        raise InputError(
            f"--samples could mean {at_site}, which a request would read, or {here}, and they "
            "differ. Give the absolute path."
        )
    return at_site


def _require_known(
    key: SiteKey, site: Site, fingerprints: list[KeyFingerprint], file: Path
) -> None:
    """Another key, or other data, would read as no trace in any model."""
    require_key(key, [fingerprint.key for fingerprint in fingerprints], file)
    own = next(fingerprint for fingerprint in fingerprints if fingerprint.key == key.name)
    found = len(set(key.witnesses(site.train, _SEARCHED)) & set(own.witnesses))
    if not found:
        raise InputError(
            "this is not the data that the key first trained with, or its samples have been "
            "renamed or changed. Their noise cannot be found again. Give the data as it was."
        )
    if found < len(own.witnesses):
        terminal.warn(
            f"of {len(own.witnesses)} samples noted when training began, {found} are still here. "
            "Samples that were deleted, renamed or changed are not checked."
        )


def read_trace(file: Path, subject: CheckedData, model: str | None = None) -> Trace:
    """Read the tracer in a model file, on the site's data or the part of it that is named."""
    setup, fingerprints = _described(file, model, subject.task)
    node_config, setup = _node_config_for(subject, setup)
    assert setup.agreed is not None
    lists = [str(_list_file(subject.samples, node_config, setup))] if subject.samples else []
    whole = Removal(clients=(node_config.client,))
    handshake = answer_handshake(node_config, setup, Scope(request=whole), lists)
    sample_list = next(iter(handshake.listings.values()), SampleList())
    if problem := handshake.error or sample_list.problem or sample_list.doubt:
        raise InputError(problem)
    learner = build_learner(node_config, setup, marked=bool(lists))
    _require_known(node_config.tracer_key(setup.seed), learner.site, fingerprints, file)
    load_weights(learner.model, file, setup)
    # The site may hold a class that a retraining has taken out of the model.
    form = setup.agreed.model_copy(update={"classes": learner.site.train.classes})
    part = Removal(
        classes=tuple(class_named(name, form) for name in subject.classes),
        samples={node_config.client: sample_list.marks} if lists else {},
    )
    scope = Scope(request=part or whole)
    if (trace := learner.evaluator.tally(scope, MeasureOrder()).trace) is None:
        raise InputError("the site trained on none of those samples: they are held out, or absent.")
    return trace


def _key_of(subject: CheckedData) -> SiteKey:
    if subject.run is None and subject.key:
        return SiteKey.read(subject.key)
    if subject.run is None or subject.client is None or subject.data or subject.key:
        raise InputError("give --key; or, for a simulated client, --run and --client.")
    manifest = load_manifest(subject.run, "federation")
    require_clients([subject.client], list(manifest.clients), keep_one=False)
    site = NodeConfig(subject.client, simulated=True, secret_keys=manifest.secret_keys)
    return site.tracer_key(manifest.settings.seeds[0])


def read_traces(file: Path, subject: CheckedData, model: str | None = None) -> dict[str, Trace]:
    """Read all that can be read of "tracer" and "canary". Canaries need only the site's key."""
    setup, fingerprints = _described(file, model, subject.task)
    partly = bool(subject.classes or subject.samples)
    if partly and not setup.tracer.strength:
        raise InputError(
            f"{file} has canaries and no tracer, and canaries say nothing of a class or of some "
            "samples. Leave out --class and --samples to check the site as a whole."
        )
    if partly or not setup.canaries.count:
        return {"tracer": read_trace(file, subject, model)}
    key = _key_of(subject)
    require_key(key, [fingerprint.key for fingerprint in fingerprints], file)
    found = {"canary": canaries_in(file, setup, key)}
    if setup.tracer.strength and (subject.data or subject.run):
        try:
            return {"tracer": read_trace(file, subject, model)} | found
        except InputError as error:
            if subject.data:
                raise
            # A simulated site, too, may have deleted its files.
            terminal.warn(f"only the canaries were read, and not the tracer: {error}")
    return found


def check(file: Path, subject: CheckedData, model: str | None, as_json: bool) -> bool:
    """Print and return whether the model carries a trace of the site's data or canaries."""
    traces = read_traces(file, subject, model)
    found: dict[str, Any] = {}
    lines, seen = [], False
    for kind, trace in traces.items():
        is_tracer = kind == "tracer"
        if (z := z_of([trace])) is None:
            name = "tracer" if is_tracer else "canaries"
            raise RunError(f"the {name} cannot be read: {trace.problem}.")
        seen |= abs(z) > alarm_among(len(traces))
        found["samples" if is_tracer else "canaries"] = trace.samples
        found |= {f"{kind}_z": z, f"{kind}_p": p_value(z)}
        things = "training samples" if is_tracer else "canaries"
        lines.append(f"On {trace.samples:,} {things}, z = {z:.2f} (p = {p_value(z):.2g}).")
    if as_json:
        terminal.emit(found | {"seen": seen})
        return seen
    terminal.say("\n".join(lines))
    terminal.say(
        "This model carries a trace of them."
        if seen
        else "No trace was seen. That shows removal only as far as the model before the request "
        "had a high z: check that one too, or read the receipt's bound."
    )
    if not seen and "tracer" not in traces:
        terminal.say("Canaries speak for your data only if the receipt's verdict rests on them.")
    return seen
