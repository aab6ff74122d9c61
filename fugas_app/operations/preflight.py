"""Try the data and the model of a simulation before Flower starts, so that refusals are quick.

This also downloads and decodes the data once, for all workers.
"""

import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clients.common.errors import InputError, quoted
from clients.data.inventory import rows_covered
from clients.data.preview import rows_as_read
from clients.data.readers.folders import site_entries
from clients.data.readers.sources import check_name, partition_id
from clients.handshake import answer_handshake
from clients.node_config import NodeConfig
from clients.protocol.data_settings import DataSettings
from clients.protocol.instructions import Removal, Scope
from clients.protocol.run_setup import HandshakeReply, Setup
from clients.site_cache import close_sites, site_at
from fugas_app.federation.return_guard import check_sample_list, first_places
from fugas_app.federation.schema import agree_on_schema
from fugas_app.launch.submit import MOST_WORKERS_PER_GPU
from fugas_app.settings.job import Job
from fugas_app.settings.keys import DEFAULT_CLIENTS, Settings
from fugas_app.settings.name_checks import require_known_ids
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import ClientRecord


def _data(settings: Settings, manifest: Manifest | None) -> DataSettings:
    return manifest.data_settings(settings) if manifest else settings.data


def count_clients(settings: Settings, manifest: Manifest | None) -> int:
    """Count the clients of a simulation: one per site if the data has sites, else as set."""
    check_name(settings.data)
    return len(site_entries(_data(settings, manifest))) or settings.clients or DEFAULT_CLIENTS


def count_gpus(settings: Settings, remote: bool = False) -> int:
    """Count the GPUs that a simulation's workers may share. It is 0 for a run on the CPU."""
    if settings.gpus is not None and settings.device != "cpu":
        return settings.gpus
    # Importing torch takes seconds, which a machine without NVIDIA's driver can be spared.
    has_driver = (
        Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") or "torch" in sys.modules
    )
    if settings.device == "cpu" or (settings.device == "auto" and not has_driver):
        return 0
    import torch

    from clients.local.batches import choose_device

    # Real nodes may have GPUs that this machine lacks.
    device = choose_device("auto" if remote else settings.device)
    return torch.cuda.device_count() if device.type == "cuda" else 0


def workers_per_gpu(settings: Settings, setup: Setup | None) -> int:
    """Count the workers that fit on one of this machine's GPUs, with the model in `setup`."""
    import torch

    from clients.exact.backbones import load_backbone
    from clients.local.gpu import worker_bytes
    from clients.local.model_setup import site_model

    if setup is None or not torch.cuda.is_available():
        return MOST_WORKERS_PER_GPU
    model = torch.nn.Module()
    if not settings.is_exact:
        model = site_model(setup, torch.device("cpu"), setup.seed)
    elif settings.model != "auto":
        is_text = bool(settings.data.text_column)
        model = load_backbone(settings.model, is_text, setup.finetune, "cpu").network
    memory = torch.cuda.get_device_properties(0).total_memory
    return min(max(memory // worker_bytes(model), 1), MOST_WORKERS_PER_GPU)


def _node_configs(setup: Setup) -> Iterator[NodeConfig]:
    for index in range(setup.clients or 0):
        yield NodeConfig.of({"partition-id": index, "num-partitions": 0}, setup, simulated=True)


def _check_lists(job: Job, handshake: HandshakeReply, record: ClientRecord) -> None:
    if handshake.holding:
        record = record.model_copy(update={"places": first_places(record, handshake.holding)})
    for sample_list in handshake.listings.values():
        assert handshake.profile is not None
        check_sample_list(handshake.profile.client, sample_list, record, job.confirmed)


def check_ids(job: Job, manifest: Manifest | None) -> None:
    """Refuse an id in the job's flags that is neither a known client's nor a simulated one's."""
    if job.command != "compare" and (job.confirmed or job.settings.federation.rebind):
        data, count = _data(job.settings, manifest), count_clients(job.settings, manifest)
        simulated = [partition_id(data, index) for index in range(count)]
        require_known_ids(job, {*simulated, *(manifest.clients if manifest else ())})


def preview_lists(job: Job, manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Describe, for each simulated client, the samples that its list names."""
    lists = job.target.sample_lists
    previews = {}
    close_sites()  # In a script or a notebook, the files may have changed since the last call.
    setup = manifest.setup(job.settings, count_clients(job.settings, manifest) if lists else 0)
    for node_config in _node_configs(setup):
        if node_config.client not in lists:
            continue
        scope = Scope(excluded=manifest.forgotten())
        handshake = answer_handshake(node_config, setup, scope, [lists[node_config.client]])
        _check_lists(job, handshake, manifest.clients[node_config.client])
        for sample_list in handshake.listings.values():
            request = {"request": Removal(samples={node_config.client: sample_list.marks})}
            site = site_at(node_config, setup, marked=True)
            previews[node_config.client] = {
                "training-samples": site.profile(scope.model_copy(update=request)).count("forget"),
                "named-by": sample_list.named_by,
                "samples": rows_as_read(site, rows_covered(site, sample_list.marks)),
                "absent": len(sample_list.absent),
                "warnings": sample_list.cautions,
            }
    return previews


def count_rows(job: Job, manifest: Manifest) -> Counter[str]:
    """Count, by request, the rows that the simulated clients have of the people on record."""
    close_sites()
    setup, rows = (
        manifest.setup(job.settings, count_clients(job.settings, manifest)),
        Counter[str](),
    )
    for node_config in _node_configs(setup):
        found = answer_handshake(node_config, setup, Scope(excluded=manifest.requested())).sightings
        rows.update({request: seen.rows for request, seen in found.items()})
    return rows


def try_out(job: Job, manifest: Manifest | None) -> Setup:
    """Open every client's data and try an unusual model, raising what the run would raise.

    Returns the setup that the clients will get.
    """
    settings = job.settings
    comparing = job.command == "compare"
    check_ids(job, manifest)
    for metric in settings.audit.metrics:
        from clients.local.probes.metrics import parameters_of

        parameters_of(metric)
    federated = None if comparing else manifest
    scope = Scope(excluded=federated.requested() if federated else Removal())
    for seed in settings.seeds:
        setup = settings.setup(seed, settings.clients)
        if federated:
            setup = federated.setup(settings, settings.clients)
            setup = setup.model_copy(update={"agrees_anew": job.command == "forget"})
        elif manifest:
            setup = manifest.with_known_classes(setup)
        handshakes = []
        for node_config in _node_configs(setup):
            file = job.target.sample_lists.get(node_config.client)
            handshake = answer_handshake(node_config, setup, scope, [file] if file else [])
            # A known site with unusable data is a failed client, which the quorum may absorb.
            record = federated.clients.get(node_config.client) if federated else None
            own = bool(site_entries(setup.data))
            if handshake.error and not (record and own):
                raise InputError(
                    f"client {quoted(node_config.client)}: {handshake.error}"
                    if own
                    else handshake.error
                )
            if record and job.new_inbox_name:
                _check_lists(job, handshake, record)
            handshakes.append(handshake)
        if federated:
            return setup
        agreed = agree_on_schema(handshakes, settings, seed if comparing else None)
        form = agreed.form
        lists = [t.sample_lists for t in agreed.requests if t.sample_lists]
        for node_config in _node_configs(setup) if lists else ():
            own_lists = [
                entry[node_config.client] for entry in lists if node_config.client in entry
            ]
            for sample_list in answer_handshake(
                node_config, setup, scope, own_lists
            ).listings.values():
                check_sample_list(node_config.client, sample_list)
    setup = setup.model_copy(update={"agreed": form, "trigger": agreed.trigger, "device": "cpu"})
    usual = settings.model in ("auto", "cnn-small", "cnn4") and min(form.shape[1:], default=0) >= 16
    if not settings.is_exact and (settings.weights or not usual):
        from clients.node import check_model
        from fugas_app.rounds.initial_model import initial_model

        initial_model(settings, form, seed)
        if problem := check_model(next(_node_configs(setup)), setup).error:
            raise InputError(problem)
    return setup
