"""What a receipt may claim, and what it must add. Each sentence follows from a record."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from clients.common.errors import quoted, quoted_list
from clients.protocol.instructions import Profile
from clients.protocol.problems import CLASSIFICATION, LANGUAGE, REGRESSION
from fugas_app.settings.keys import Settings
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import LedgerRequest
from fugas_app.store.phase import PhaseFolder, Row
from strategies import EXACT, RETRAININGS

ON_CANARIES = (
    "Canaries are made-up samples. They show whether what a client taught is still in the model, "
    "and do not test any one of its real samples."
)
ON_COPIES = (
    "Copies of its samples at another client would stay in the model. The server notices them only "
    "if the two clients hold much the same data."
)
ON_SUBTRACTION = (
    "Whoever kept an earlier model, as any site can, learns much of what this data added by "
    "subtracting it from a later one."
)


def unscored(manifest: Manifest, request: LedgerRequest) -> Iterator[str]:
    """Describe data that the model may have learnt, but that was gone before the audit looked."""
    for client in sorted(manifest.holders(request.removal)):
        record, marks = manifest.clients[client], request.removal.samples.get(client, ())
        if absent := len(set(marks) & set(record.absent)):
            yield (
                f"Client {quoted(client)} could not find {absent:,} of the listed samples, so they "
                "were not scored."
            )
        if record.lost and (client in request.removal.clients or request.removal.classes):
            yield (
                f"Client {quoted(client)} had deleted {record.lost:,} samples since it joined. "
                "The model may have learnt from them, and they were not scored."
            )


def _other_copies(manifest: Manifest, request: LedgerRequest) -> Iterator[str]:
    """Describe the ways in which the same data may still be trained on."""
    left = manifest.requested().clients
    staying = {client: record for client, record in manifest.clients.items() if client not in left}
    for client in request.removal.clients:
        own = manifest.clients[client].holding
        alike = [
            c for c, r in staying.items() if own and r.holding and own.resembles(r.holding.sketch)
        ]
        if alike:
            yield (
                f"Client {quoted_list(alike)} holds some of the same samples as client "
                f"{quoted(client)}, and goes on training on them."
            )
    covered = {r.notice for r in manifest.ledger} if request.started_over else {request.notice}
    for inbox_request in (
        inbox_request for inbox_request in manifest.inbox if inbox_request.name in covered
    ):
        for client, count in (+Counter(inbox_request.unmatched)).items():
            yield (
                f"At client {quoted(client)}, {count:,} listed names matched no sample, and were "
                "taken as deleted. If they were mistyped, or were line numbers and the rows come "
                "back, those samples are still trained on."
            )
        for client, count in inbox_request.twins.items():
            yield (
                f"At client {quoted(client)}, {count:,} listed rows have the same values as rows "
                "with other ids. Those rows stay."
            )
    if vouched := [client for client, record in staying.items() if record.vouched]:
        yield (
            f"That client {quoted_list(vouched)} holds no forgotten data under other names "
            "or values could not be checked. It rests on the operator's word."
        )


def _rebuild(
    manifest: Manifest, request: LedgerRequest, settings: Settings, pure: bool
) -> Iterator[str]:
    if any(training.assumed for training in manifest.trainings):
        yield "The settings of early trainings were not stored, so a later one's were replayed."
    if not settings.starts_clean:
        yield "The model was rebuilt from the starting weights, and keeps whatever they had learnt."
    elif settings.weights or settings.is_pretrained:
        yield (
            "The model was rebuilt without this data, from pretrained weights. That those never "
            "saw it is the operator's word."
        )
    elif request.method.name in RETRAININGS:
        yield "The model was trained anew without this data" + (
            ", so no round used what the request names."
            if pure
            else ", as far as the sites can tell it from theirs."
        )


def limits(
    manifest: Manifest,
    request: LedgerRequest,
    profiles: Sequence[Profile],
    settings: Settings,
    stages: Mapping[str, PhaseFolder],
    rows: list[Row],
) -> Iterator[str]:
    """Yield the sentences of a receipt's `limits`, which say what its verdict does not show."""
    has_canaries = "canary_z" in rows[-1]
    yield (
        "The audit is evidence, not a guarantee. With no retrained model to compare with, it asks "
        "only whether the forgotten data stands out from held-out data of the same clients"
        + (", and whether the model has learnt its tracer." if "tracer_z" in rows[-1] else ".")
        + (" It also asks whether the model knows their canaries." if has_canaries else "")
    )
    if has_canaries:
        yield ON_CANARIES
    if request.looks > 1 and request.method.name not in RETRAININGS:
        yield (
            f"Each attempt is a chance to pass by luck, so the verdict allows for {request.looks}: "
            f"its bounds hold with {1 - 0.05 / request.looks:.1%} in place of 95%."
        )
    if not (settings.tracer.strength or has_canaries):
        lack = (
            "No canaries speak for this data" if settings.task == LANGUAGE else "There is no tracer"
        )
        yield f"{lack}, so much of what the model memorised could go unseen."
    if not any(profile.forget for profile in profiles):
        yield "No client could score the forgotten data, so forgetting itself was not measured."
    yield from unscored(manifest, request)
    present = {profile.client for profile in profiles if profile.forget}
    if request.removal.classes and (silent := manifest.holders(request.removal) - present):
        yield (
            f"Client {quoted_list(silent)} held some of the data, and neither counted nor "
            "scored it."
        )
    if not {"accuracy", "loss"} & rows[-1].keys():
        yield "The retained clients hold no test data, so accuracy was not checked."
    if any(phase.summary().told_poison for phase in stages.values()):
        yield "The method was told which samples were poisoned, which only the audit should know."
    away = {c for phase in stages.values() for row in phase.rows() for c in row.get("missing", ())}
    if away:
        again = " Give the same command again when it is back." if request.started_over else ""
        yield (
            f"Client {quoted_list(away)} missed rounds, so the model may serve it less well.{again}"
        )
    copies = list(_other_copies(manifest, request))
    yield from copies
    if request.started_over:
        yield from _rebuild(manifest, request, settings, pure=not copies)
    else:
        yield ON_SUBTRACTION
    if request.removal.clients:
        yield ON_COPIES
    if request.removal.samples:
        yield "The request covers the listed clients' samples, and no copy at another client."
    form = manifest.form
    if request.scale and request.scale.in_doubt:
        yield (
            f"At client {quoted_list(request.scale.in_doubt)}, the forgotten rows may have shaped "
            "how the others are read."
        )
    if request.scale and request.scale.is_whole:
        yield (
            "The first weights were drawn anew. Any list of classes, and the columns' encoding, "
            "centres and scales, were taken anew from the retained data."
        )
    elif request.scale:
        yield (
            "Each column's centre and scale were taken anew from the retained data. The columns' "
            "encoding and any list of classes were agreed before, and some of that stays, since a "
            "site was away, or the settings or the model fix it."
        )
    elif manifest.scaling or form.canary_levels or any(feature.fill for feature in form.features):
        yield "Each column's coarse centre and scale were taken before this request, and stay."
    if settings.task == REGRESSION:
        when = "anew from the retained data" if request.scale else "before this request, and stay"
        yield f"The target's coarse centre and scale were taken {when}."
    if settings.task not in (CLASSIFICATION, REGRESSION):
        return
    is_table = len(manifest.form.shape) == 1 and 0 not in manifest.form.shape
    if rows[-1]["verdict"] == "inconclusive" and (is_table or settings.is_pretrained):
        features = "the pretrained model's output" if settings.is_pretrained else "these columns"
        yield (
            f"This could have been exact. A run that begins with train.mode={EXACT} puts a head on "
            f"{features}, and forgets with no audit."
        )


def on_earlier_requests(readings: Sequence[Row]) -> Iterator[str]:
    """Say which earlier requests' data shows in the new model, or could not be looked for."""
    for reading in readings:
        if reading["seen"]:
            found = {kind: reading.get(f"{kind}_z") for kind in ("tracer", "canary")}
            scores = [f"a {kind} z of {z:.1f}" for kind, z in found.items() if z is not None]
            yield (
                f"The data of request {reading['request']} shows in this model, with "
                f"{' and '.join(scores)}. Make that request again."
            )
    if unread := [str(reading["request"]) for reading in readings if reading["seen"] is None]:
        yield (
            f"The data of request {', '.join(unread)} could not be looked for in this model. A "
            "site that has left can do that itself, with fugas check. For samples or a class, "
            "that needs the tracer."
        )
