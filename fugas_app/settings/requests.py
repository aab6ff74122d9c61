"""The requests of a comparison: one, one for each client, or a sequence."""

from collections.abc import Iterable, Sequence

from clients.common.errors import InputError, quoted
from clients.protocol.instructions import derive_seed
from clients.protocol.schema import Schema
from fugas_app.settings.job import RequestSpec
from fugas_app.settings.keys import Settings
from fugas_app.settings.name_checks import class_named, require_clients, with_ids_as_in

REQUEST_KEYS = ("forget", "forget-classes", "forget-samples", "then")
RANDOM, EACH = "random", "each"


def sample_lists(entries: Iterable[str]) -> dict[str, str]:
    """Read `--samples` flags, such as `ID=FILE` or `ID=30%`, into a dict by client id."""
    lists: dict[str, str] = {}
    for entry in entries:
        client, _, which = entry.partition("=")
        if not which or client in lists:
            raise InputError(f"--samples {quoted(entry)}: give ID=FILE or ID=30%, once per client.")
        lists[client] = which
    return lists


def parse_request(entry: str) -> RequestSpec:
    """Read a request that is written as client:ID, class:LABEL or samples:ID=LIST."""
    kind, _, what = entry.partition(":")
    if kind == "samples":
        return RequestSpec(sample_lists=sample_lists([what]))
    if kind not in ("client", "class") or not what:
        raise InputError(
            f"then cannot hold {quoted(entry)}. Write client:ID, class:LABEL or samples:ID=30%."
        )
    return RequestSpec(clients=(what,)) if kind == "client" else RequestSpec(classes=(what,))


def _as_written(settings: Settings) -> list[RequestSpec]:
    lists = sample_lists(settings.forget_samples)
    first = RequestSpec(
        clients=settings.forget, classes=settings.forget_classes, sample_lists=lists
    )
    return [first, *map(parse_request, settings.then)]


def check_requests(settings: Settings) -> None:
    """Refuse a comparison's requests for the mistakes that show without any data."""
    if not _as_written(settings)[0]:
        raise InputError("forget cannot be empty, unless classes or samples are named.")
    if settings.then and settings.return_.rounds:
        raise InputError("nothing returns in a sequence of requests. Set return.rounds=0.")


def requests_of(
    settings: Settings, seed: int, known: Sequence[str], form: Schema
) -> list[RequestSpec]:
    """List a seed's requests, with `each`, `random` and class numbers resolved to true names."""
    targets = [with_ids_as_in(target, known) for target in _as_written(settings)]
    if settings.forget == (EACH,) and EACH not in known:
        if len(targets) > 1:
            raise InputError("forget=each cannot begin a sequence. Name a client, or random.")
        return [
            _checked([targets[0].model_copy(update={"clients": (c,)})], known, form)[0]
            for c in known
        ]
    named = {client for target in targets for client in (*target.clients, *target.sample_lists)}
    free = sorted(set(known) - named, key=lambda client: derive_seed(seed, RANDOM, client))

    def drawn(client: str) -> str:
        return free.pop() if client == RANDOM and RANDOM not in known and free else client

    for place, target in enumerate(targets):
        lists = {drawn(client): which for client, which in target.sample_lists.items()}
        clients = tuple(map(drawn, target.clients))
        targets[place] = target.model_copy(update={"clients": clients, "sample_lists": lists})
    return _checked(targets, known, form)


def _checked(
    sequence: Sequence[RequestSpec], known: Sequence[str], form: Schema
) -> list[RequestSpec]:
    left, gone, result = set[str](), set[str](), []
    for target in sequence:
        classes = tuple(class_named(name, form) for name in target.classes)
        require_clients(list(target.sample_lists), known, keep_one=False)
        repeated = left & set(target.clients) | gone & set(classes)
        left, gone = left | set(target.clients), gone | set(classes)
        if again := repeated | (left & target.sample_lists.keys()):
            raise InputError(f"{quoted(min(again))} is named again after it has been forgotten.")
        require_clients(sorted(left), known)
        if gone >= set(form.classes):
            raise InputError("that would forget every class. At least one must be retained.")
        result.append(target.model_copy(update={"classes": classes}))
    return result


def title_of(target: RequestSpec) -> str:
    """Name a request for a table or a message, as in "client 3 and class cat"."""
    parts = [f"client {client}" for client in target.clients]
    parts += [f"class {name}" for name in target.classes]
    parts += [f"{which} of client {client}" for client, which in target.sample_lists.items()]
    return " and ".join(parts)
