"""Record people's requests in a user's app, and have the sites look their ids up."""

import copy
from base64 import b64encode
from collections.abc import Collection, Sequence
from functools import partial
from logging import WARNING

from flwr.common import log
from flwr.common.serde import recorddict_to_proto

from clients.common.errors import InputError, quoted_list
from clients.protocol.own_app import PeopleOrder
from fugas_app.errors import RunError
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import as_record
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.strategy_state import nested
from fugas_app.forgettable.training import as_trained
from fugas_app.settings.people_list import NamedPerson
from fugas_app.store.inbox import read_inbox
from fugas_app.store.people import note_sightings
from fugas_app.store.people_batch import PeopleBatch

_KEYWORDS = {"--set data.shared-ids=true": "shared_ids=True", "--confirm-absent": "confirm_absent="}
"""What an app passes in place of the command's flags that a refusal names."""


def _ask(run: AppRun, sites: Collection[str], trial: str | None = None) -> dict[str, str]:
    """Note the keys and the sightings of those sites that are connected. Returns their problems."""
    manifest = run.manifest
    manifest.inbox = read_inbox(run.out)
    blank = PeopleOrder(shared_ids=manifest.settings.data.shared_ids)
    answers = run.grid.ask_about_people(
        {
            node: (run.people_for(site) or blank).model_copy(update={"trial": trial})
            for node, site in run.grid.connected().items()
            if site in sites
        }
    )
    keys = {answer.id_key for answer in answers.values() if answer.id_key}
    if blank.shared_ids and len(keys) > 1:
        raise InputError(f"the id-key of sites {quoted_list(answers)} must be copies of one file.")
    for site, answer in answers.items():
        manifest.clients[site].id_key = answer.id_key or manifest.clients[site].id_key
    manifest.save(run.out)
    if trial:
        sightings = {site: told.sightings for site, told in answers.items()}
        for warning in note_sightings(run.out, manifest, sightings):
            run.reporter.warn(warning)
        manifest.inbox = read_inbox(run.out)
    return {site: told.people_problem for site, told in answers.items() if told.people_problem}


def _trial(run: AppRun, arguments: StartArguments) -> str:
    """Have the strategy write a first round's message, which costs no privacy budget."""
    strategy = next(part for _, part in nested(run.strategy) if "accountant" not in vars(part))
    config = as_trained(arguments, run, 0).train_config
    with run.choosing_sites(passes_over_absent=True):
        first = as_record(run.initial())
        messages = list(copy.copy(strategy).configure_train(1, first, config, run.grid))
    if not messages:
        raise RunError("the strategy chose no site for a first round.")
    return b64encode(recorddict_to_proto(messages[0].content).SerializeToString()).decode()


def look_up(run: AppRun, arguments: StartArguments) -> dict[str, str]:
    """Have the sites look for the ids that none has found yet. Returns their problems."""
    staying = run.manifest.staying() & run.trained_sites()
    people = (r.person for r in read_inbox(run.out) if r.person and r.person.id)
    sites = {
        site
        for person in people
        if not person.is_checked
        for site in (staying if person.everywhere else staying & {person.site})
    }
    return _ask(run, sites, _trial(run, arguments)) if sites else {}


def record_people(
    run: AppRun,
    people: Sequence[NamedPerson],
    confirmed: Collection[str],
    shared_ids: bool,
    arguments: StartArguments,
) -> tuple[bool, list[str]]:
    """Put each person's request on record, unless it cannot be met.

    Returns whether any is accepted, and the refusals. Those name ids, so no file may get them.
    """
    manifest = run.manifest
    shared_ids |= manifest.settings.data.shared_ids
    manifest.keep_id_settings(manifest.settings.data.model_copy(update={"shared_ids": shared_ids}))
    batch = PeopleBatch(run.out, manifest, people, confirmed, shared_ids)
    sites = manifest.staying() if shared_ids else {person.site for person in batch.people.values()}
    problems = _ask(run, sites - set(manifest.forgotten().clients))
    cause = next(iter(problems.values()), "it is not connected")
    made = batch.requests(no_key=f"its site has sent no key for ids, as {cause}.")
    for _, request in made:
        request.save(run.out)
    try:
        kept = batch.withdraw_mistakes(made, partial(log, WARNING, "%s"), look_up(run, arguments))
    except Exception:  # Nothing has checked these ids.
        for _, request in made:
            request.path(run.out).unlink(missing_ok=True)
        raise
    manifest.inbox, refusals = read_inbox(run.out), batch.refusals
    for flag, keyword in _KEYWORDS.items():
        refusals = [refusal.replace(flag, keyword) for refusal in refusals]
    return bool(kept or not refusals), [f"{refusal} It is not recorded." for refusal in refusals]
