"""Bring the sites' descriptions of their data to one schema, and choose the backdoor's target."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from clients.common.errors import InputError, natural_order, quoted, quoted_list, suggestion
from clients.data.samples import merged_classes, require_distinct
from clients.protocol.data_settings import DataSettings
from clients.protocol.exact import MOST_FEATURES
from clients.protocol.instructions import Profile
from clients.protocol.problems import LANGUAGE, REGRESSION
from clients.protocol.run_setup import GREY_MARGIN, HandshakeReply, Trigger
from clients.protocol.schema import MOST_CLASSES, Schema
from fugas_app.federation.features import canary_levels, target_level, with_features
from fugas_app.federation.pretrained_classes import in_the_models_order
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.keys import Settings
from fugas_app.settings.name_checks import (
    check_augmentation,
    class_named,
    require_clients,
    spelt_as_in,
)
from fugas_app.settings.requests import requests_of
from fugas_app.settings.unused import refuse_unused


@dataclass(frozen=True)
class AgreedSchema:
    """What a new run fixes once every client has described its data."""

    form: Schema
    scaling: list[tuple[float, float]]
    profiles: list[Profile]
    trigger: Trigger | None
    requests: list[RequestSpec]


def agree_on_schema(
    handshakes: Sequence[HandshakeReply],
    settings: Settings,
    seed: int | None = None,
    earlier: Schema | None = None,
) -> AgreedSchema:
    """Merge the clients' descriptions of their data into one schema, or refuse a mismatch.

    A comparison gives its `seed`, and gets that seed's requests too. It keeps the canaries' levels
    of its `earlier` seeds.
    """
    profiles = [handshake.profile for handshake in handshakes if handshake.profile]
    known = [profile.client for profile in profiles]
    form, scaling = with_features(_agree(handshakes, settings.data), handshakes)
    if settings.is_exact:
        _require_few_columns(handshakes)
    if settings.task == REGRESSION:
        # A comparison's seeds may draw other samples, and must agree on one schema.
        found = (
            (earlier.target_centre, earlier.target_scale) if earlier else target_level(handshakes)
        )
        form = form.model_copy(update={"target_centre": found[0], "target_scale": found[1]})
    if form.rules.refuses_unused_settings:
        refuse_unused(settings, form)
        form = form.model_copy(update={"tokenizer": _tokenizer(settings, form, earlier)})
    if form.has_classes and form.rules.takes_models_class_order:
        form = form.model_copy(update={"classes": in_the_models_order(form.classes, settings)})
    if settings.canaries.count:
        levels = earlier.canary_levels if earlier else canary_levels(form, scaling, handshakes)
        form = form.model_copy(update={"canary_levels": tuple(levels)})
    check_augmentation(settings, form)
    requests = [] if seed is None else requests_of(settings, seed, known, form)
    named = tuple(spelt_as_in(client, known) for client in settings.forget)
    carriers = requests[0].clients if requests else named
    plain = requests in ([], [RequestSpec(clients=carriers)])
    if settings.backdoor.plant and not (plain and carriers):
        raise InputError("a backdoor needs one request, for whole clients. Unset backdoor.plant.")
    if settings.backdoor.plant and settings.backdoor.repeats > 1 and not requests:
        raise InputError("backdoor.repeats is for comparisons, since it copies samples. Unset it.")
    # A backdoor drowns the tracer, and canaries take its place.
    by_default = bool(requests) and plain and form.has_classes and not settings.leaves_traces
    trigger = _choose_trigger(settings, form, profiles, carriers, by_default)
    standardises = settings.model in ("auto", "mlp")
    return AgreedSchema(form, scaling if standardises else [], profiles, trigger, requests)


def _require_few_columns(handshakes: Sequence[HandshakeReply]) -> None:
    """Refuse at once what a site would refuse after its work. A column gives two features."""
    most = max(sum(column.known == 1 for column in reply.columns) for reply in handshakes)
    if 2 * most > MOST_FEATURES:
        raise InputError(
            f"{most:,} columns give an exact head at least {2 * most:,} features, and the limit "
            f"is {MOST_FEATURES:,}. Ignore some columns, or unset train.mode."
        )


def _tokenizer(settings: Settings, form: Schema, earlier: Schema | None) -> str:
    """An exact head's sums carry a digest of their own."""
    if earlier or settings.is_exact or not settings.model.startswith("hf:"):
        return earlier.tokenizer if earlier else ""
    from clients.local.pretrained import first_look  # Late, since it imports torch.

    return first_look(settings.model.removeprefix("hf:"), form.is_text, form.task == LANGUAGE)


def _agree(handshakes: Sequence[HandshakeReply], data: DataSettings) -> Schema:
    forms = {g.profile.client: g.form for g in handshakes if g.profile and g.form}
    (first, form), *_ = forms.items()
    for client, other in forms.items():
        if other.columns != form.columns:
            raise InputError(
                f"clients {quoted(first)} and {quoted(client)} differ in the columns "
                f"{quoted_list(set(other.columns) ^ set(form.columns))}. Give all sites the same."
            )
        if other.shape != form.shape:
            raise InputError(
                f"samples have the shape {form.shape} at client {quoted(first)}, but "
                f"{other.shape} at client {quoted(client)}. Give all sites the same kind of data."
            )
        if other.target_shape != form.target_shape:
            raise InputError(
                f"targets have the shape {form.target_shape} at client {quoted(first)}, but "
                f"{other.target_shape} at client {quoted(client)}."
            )
    for key, values in (("data.mean", data.mean), ("data.std", data.std)):
        if len(values) not in (1, form.shape[0]):
            raise InputError(f"{key} needs one value, or one per channel ({form.shape[0]}).")
    classes = _shared_classes([other.classes for other in forms.values()])
    require_distinct([] if data.classes else classes)
    if nowhere := set.intersection(*(set(g.unignored) for g in handshakes if g.form)):
        name = min(nowhere)
        raise InputError(
            f"no site has a column {quoted(name)} to ignore. {suggestion(name, form.columns)}"
        )
    if form.has_classes and not 2 <= len(classes) <= MOST_CLASSES:
        raise InputError(
            f"a classifier needs 2 to {MOST_CLASSES:,} classes, and the data has {len(classes):,}."
        )
    return form.model_copy(update={"classes": classes})


def _shared_classes(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """Unite the sites' classes. "Cat" and "cat" are one, unless some site tells them apart."""
    if whole := merged_classes(lists):
        return whole
    distinct = {
        folded
        for classes in lists
        for folded, count in Counter(name.casefold() for name in classes).items()
        if count > 1
    }
    names = sorted({name for classes in lists for name in classes})
    spelt = {name if name.casefold() in distinct else name.casefold(): name for name in names}
    return tuple(sorted(spelt.values(), key=natural_order))


def _choose_trigger(
    settings: Settings,
    schema: Schema,
    profiles: Sequence[Profile],
    carriers: tuple[str, ...],
    by_default: bool,
) -> Trigger | None:
    """The backdoor probe, aimed at the forgetting clients' rarest class unless one is set."""
    backdoor, is_image = settings.backdoor, len(schema.shape) == 3
    if not (
        backdoor.plant or (backdoor.plant is None and by_default and (is_image or schema.is_text))
    ):
        attack = (backdoor.shift, backdoor.start, backdoor.boost, backdoor.repeats)
        if backdoor.plant is None and attack != (0, 1, 1, 1):
            raise InputError(
                "backdoor.shift, start, boost and repeats need a backdoor, and this run has none. "
                "Set backdoor.plant=true."
            )
        return None
    reach = backdoor.size + (GREY_MARGIN if backdoor.pattern == "grey" else 0)
    if not schema.is_text and (not is_image or reach > min(schema.shape[1:])):
        raise InputError(
            f"a trigger of {backdoor.size}×{backdoor.size} pixels does not fit samples of the "
            f"shape {schema.shape}. Lower backdoor.size, or set backdoor.plant=false."
        )
    if backdoor.start > max(settings.train.rounds, 1):
        raise InputError(
            f"backdoor.start is {backdoor.start}, but training ends with round "
            f"{settings.train.rounds}, so nobody would teach the trigger. Start it earlier."
        )
    if backdoor.shift and backdoor.target:
        raise InputError("backdoor.shift and backdoor.target both choose the label. Unset one.")
    if backdoor.shift >= len(schema.classes):
        raise InputError(f"backdoor.shift must be below the {len(schema.classes)} classes.")
    require_clients(carriers, [profile.client for profile in profiles])
    held: Counter[str] = Counter()
    for profile in profiles:
        if profile.client in carriers:
            held.update(profile.keep)
            held.update(profile.forget)
    target = backdoor.target or min(schema.classes, key=lambda name: held[name])
    return Trigger(
        clients=carriers,
        target=None if backdoor.shift else class_named(target, schema),
        size=backdoor.size,
        share=backdoor.share,
        spans_data=True,
        shift=backdoor.shift,
        start=backdoor.start,
        boost=backdoor.boost,
        pattern=backdoor.pattern,
        repeats=backdoor.repeats,
    )
