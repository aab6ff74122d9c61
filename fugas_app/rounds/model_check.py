"""Before the first round: check the clients' model, and warn of what is odd in their data."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from flwr.common import GetPropertiesIns

from clients.common.errors import InputError, quoted, quoted_list
from clients.common.references import PRETRAINED, is_reference
from clients.local.memory import memory_problem
from clients.local.model_setup import is_built_in, pretrained_model
from clients.local.pretrained import require_targets
from clients.protocol.problems import LANGUAGE
from clients.protocol.run_setup import TRIAL, HandshakeReply, Setup
from fugas_app.federation.admission import read_handshake
from fugas_app.federation.members import Federation
from fugas_app.rounds.initial_model import InitialModel
from fugas_app.store.tensors import write_arrays


def merged_cautions(cautions: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield each of the clients' warnings once. Unless all gave it, it names those that did."""
    clients: dict[str, list[str]] = {}
    for client, own in cautions.items():
        for caution in own:
            clients.setdefault(caution, []).append(client)
    for caution, names in clients.items():
        yield caution if len(names) == len(cautions) else f"client {quoted_list(names)}: {caution}"


def warn_of_data(federation: Federation) -> None:
    """Repeat the warnings that the sites gave about their data in the handshake."""
    members = federation.members.items()
    for caution in merged_cautions({c: member.handshake.cautions for c, member in members}):
        federation.reporter.warn(caution)


def _try_export(setup: Setup, folder: Path) -> None:
    """Export a copy of the untrained model, so that what trains is known to export."""
    assert setup.agreed is not None
    if not setup.agreed.rules.refuses_unused_settings:
        return
    model = pretrained_model(setup.model, setup.agreed, setup.finetune, setup.data)
    require_targets(model, setup.finetune)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=folder) as draft:
        try:
            model.save_folders(Path(draft), setup.agreed.classes)
        except Exception as error:  # Each library has errors of its own.
            if isinstance(error, OSError) or memory_problem(error):
                raise
            problem = " ".join(str(error).split())[:300]
            raise InputError(
                f"the model {quoted(setup.model)} could not be exported after training: {problem}"
            ) from None


def check_clients_model(
    federation: Federation, start: InitialModel, frozen_file: Path, new: bool
) -> None:
    """Add the model's layout to the clients' setup.

    For a `new` model, also store its frozen weights, and refuse a model that fails on a client's
    data.
    """
    setup = federation.setup.model_copy(update={"residence": start.sent_layers(frozen_file)})
    federation.setup = setup
    members = list(federation.members.values())
    if not new:
        return
    if setup.model.startswith(PRETRAINED):
        _try_export(setup, frozen_file.parent)
    if start.frozen:
        write_arrays(frozen_file, start.frozen, plain=True)
    cautions: dict[str, tuple[str, ...]] = {}
    if not is_built_in(setup.model) or is_reference(setup.task):
        asked = [m for m in members if m.connected and m.profile.count("all")]
        # Simulated clients share their code, so one speaks for all. But each has texts of its own.
        if federation.partitions and setup.task != LANGUAGE:
            asked = asked[:1]
        answers = federation.ask([(member, GetPropertiesIns({TRIAL: True})) for member in asked])
        for member, answer in zip(asked, answers, strict=True):
            handshake = read_handshake(answer, member.client)
            problem = handshake.error if isinstance(handshake, HandshakeReply) else handshake.reason
            if problem:
                frozen_file.unlink(missing_ok=True)
                raise InputError(f"client {quoted(member.client)}: {problem}")
            cautions[member.client] = getattr(handshake, "cautions", ())
    for caution in (*merged_cautions(cautions), *start.cautions):
        federation.reporter.warn(caution)
