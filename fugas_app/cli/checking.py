"""`fugas check`: a site reads its own trace in a model file, with no server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clients.common.errors import InputError, quoted
from clients.common.references import is_reference
from clients.data.folders import site_entries
from clients.data.key import Key
from clients.data.site import Site
from clients.greeting import greet
from clients.local.state import load_named
from clients.node import build_learner
from clients.protocol.holding import Listing
from clients.protocol.instructions import MeasureOrder, Removal, Scope, Trace
from clients.protocol.setup import (
    DataSettings,
    FinetuneSettings,
    Schema,
    Seal,
    Setup,
    TracerSettings,
)
from clients.seat import Seat
from fugas_app.audit.probes.tracer import ALARM, p_value, z_of
from fugas_app.cli import display
from fugas_app.errors import RunError
from fugas_app.settings.naming import class_named, require_clients
from fugas_app.store.manifest import load_manifest
from fugas_app.store.tensors import read_arrays, read_facts

_SEARCHED = 4096
"""Samples that were added later can rank ahead of the witnesses."""


@dataclass(frozen=True)
class Subject:
    """Whose data to look for, and which part of it."""

    data: str | None = None
    key: Path | None = None
    client: str | None = None
    run: Path | None = None
    classes: tuple[str, ...] = ()
    samples: Path | None = None


def _described(file: Path, model: str | None) -> tuple[Setup, list[Seal]]:
    try:
        facts = read_facts(file)
        form = Schema(**{name: facts[name] for name in Schema.model_fields if name in facts})
        tracer, stored = facts.get("tracer"), str(facts["model"])
        if tracer:
            data, settings = DataSettings(**tracer["data"]), TracerSettings(**tracer["settings"])
            seals = [Seal(**seal) for seal in tracer["seals"]]
    except (KeyError, TypeError, ValueError):
        state = "is not a model that fugas export wrote" if file.exists() else "does not exist"
        raise InputError(f"{file} {state}.") from None
    if "frozen" in facts:
        raise InputError(
            f"{file} lacks the frozen weights. Check the file that fugas export writes."
        )
    if not tracer:
        raise InputError(f"{file} was trained without a tracer, so there is no trace to read.")
    if model is None and is_reference(stored):
        raise InputError(
            f"{file} names the model {quoted(stored)}, and code is never loaded on a file's word. "
            "If that is your model, give it as --model."
        )
    setup = Setup(
        seed=0, data=data, model=model or stored, device="auto", agreed=form, tracer=settings
    )
    return setup.model_copy(
        update={"finetune": FinetuneSettings(**facts.get("finetune", {}))}
    ), seals


def _seated(subject: Subject, setup: Setup) -> tuple[Seat, Setup]:
    if subject.run is None and subject.data and subject.key:
        Key.read(subject.key)  # A key that is missing must not be created here.
        return Seat(subject.client or "site", subject.data, key_file=str(subject.key)), setup
    if subject.run is None or subject.client is None or subject.data or subject.key:
        raise InputError("give --data and --key; or, for a simulated client, --run and --client.")
    manifest = load_manifest(subject.run, "federation")
    require_clients([subject.client], list(manifest.clients), keep_one=False)
    simulated = manifest.setup(manifest.settings, len(manifest.clients))
    source = site_entries(simulated.data).get(subject.client)
    if source is None and not subject.client.isdecimal():
        raise InputError(f"the data of client {quoted(subject.client)} is not in {subject.run}.")
    place = 0 if source else int(subject.client)
    path = None if source is None else str(source)
    seat = Seat(subject.client, path, place, len(manifest.clients), simulated=True)
    data = simulated.data.model_copy(update={"augment": setup.data.augment})
    return seat, setup.model_copy(update={"seed": simulated.seed, "data": data})


def _require_known(key: Key, site: Site, seals: list[Seal], file: Path) -> None:
    """Another key, or other data, would read as no trace in any model."""
    seal = next((seal for seal in seals if seal.key == key.name), None)
    if seal is None:
        raise InputError(
            f"no site began training {file} with this key, so it cannot read a trace there. If "
            "yours took part, restore the key that it first had."
        )
    found = len(set(key.witnesses(site.train, _SEARCHED)) & set(seal.witnesses))
    if not found:
        raise InputError(
            "this is not the data that the key first trained with, or its samples have been "
            "renamed or changed. Their noise cannot be found again. Give the data as it was."
        )
    if found < len(seal.witnesses):
        display.warn(
            f"of {len(seal.witnesses)} samples noted when training began, {found} are still here. "
            "Samples that were deleted, renamed or changed are not checked."
        )


def read_trace(file: Path, subject: Subject, model: str | None = None) -> Trace:
    setup, seals = _described(file, model)
    seat, setup = _seated(subject, setup)
    assert setup.agreed is not None
    lists = [str(subject.samples.absolute())] if subject.samples else []
    greeting = greet(seat, setup, Scope(), lists)
    listing = next(iter(greeting.listings.values()), Listing())
    if problem := greeting.error or listing.problem or listing.doubt:
        raise InputError(problem)
    learner = build_learner(seat, setup, marked=bool(lists))
    _require_known(seat.tracer_key(setup.seed), learner.site, seals, file)
    try:
        load_named(learner.model, read_arrays(file)[0])
    except (KeyError, RuntimeError, ValueError):
        raise InputError(f"{file} does not fit the model {quoted(setup.model)}.") from None
    part = Removal(
        classes=tuple(class_named(name, setup.agreed) for name in subject.classes),
        samples={seat.client: listing.marks} if lists else {},
    )
    scope = Scope(request=part or Removal(clients=(seat.client,)))
    if (trace := learner.examiner.tally(scope, MeasureOrder()).trace) is None:
        raise InputError("the site trained on none of those samples: they are held out, or absent.")
    return trace


def check(file: Path, subject: Subject, model: str | None, as_json: bool) -> None:
    trace = read_trace(file, subject, model)
    if (z := z_of([trace])) is None:
        raise RunError(f"the tracer cannot be read: {trace.problem}.")
    seen = abs(z) > ALARM
    found: dict[str, Any] = {"samples": trace.samples, "tracer_z": z, "tracer_p": p_value(z)}
    if as_json:
        display.emit(found | {"seen": seen})
        return
    display.say(f"On {trace.samples:,} training samples, z = {z:.2f} (p = {p_value(z):.2g}).")
    display.say(
        "This model carries a trace of them."
        if seen
        else "No trace was seen. That shows removal only as far as the model before the request "
        "had a high z: check that one too, or read the receipt's bound."
    )
