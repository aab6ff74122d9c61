"""Record people's requests in a user's app, and have the sites look their ids up."""

import copy
from base64 import b64encode
from collections.abc import Collection, Sequence

from flwr.common.serde import recorddict_to_proto

from clients.common.errors import InputError, quoted, quoted_list
from clients.protocol.own_app import PeopleOrder
from fugas_app.errors import RunError
from fugas_app.forgettable.app_run import AppRun
from fugas_app.forgettable.arrays import as_record
from fugas_app.forgettable.hooked_start import StartArguments
from fugas_app.forgettable.strategy_state import nested
from fugas_app.forgettable.training import as_trained
from fugas_app.settings.people_list import NamedPerson, tidied
from fugas_app.store.inbox import InboxRequest, read_inbox
from fugas_app.store.people import id_keys, new_request, note_sightings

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
        note_sightings(run.out, manifest, {site: told.sightings for site, told in answers.items()})
        manifest.inbox = read_inbox(run.out)
    return {
        site: answer.people_problem or "a client of start_client cannot leave a person out"
        for site, answer in answers.items()
        if answer.people_problem or not answer.id_key
    }


def _trial(run: AppRun, arguments: StartArguments) -> str:
    """Have the strategy write a first round's message, which costs no privacy budget."""
    strategy = next(part for _, part in nested(run.strategy) if "accountant" not in vars(part))
    config = as_trained(arguments, run.out, run.manifest.trainings[0]).train_config
    with run.choosing_sites(passes_over_absent=True):
        first = as_record(run.initial())
        messages = list(copy.copy(strategy).configure_train(1, first, config, run.grid))
    if not messages:
        raise RunError("the strategy chose no site for a first round.")
    return b64encode(recorddict_to_proto(messages[0].content).SerializeToString()).decode()


def look_up(run: AppRun, arguments: StartArguments) -> dict[str, str]:
    """Have the sites look for the ids that none has found yet. Returns their problems."""
    staying = {site for site in run.manifest.staying() if run.manifest.clients[site].classes}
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
) -> list[str]:
    """Put each person's request on record, unless it cannot be met. Returns those refusals."""
    manifest, refusals, named = run.manifest, [], dict[object, NamedPerson]()
    shared_ids |= manifest.settings.data.shared_ids
    manifest.keep_id_settings(manifest.settings.data.model_copy(update={"shared_ids": shared_ids}))
    for person in people:
        try:
            person = tidied(person, manifest.clients, shared_ids)
            named.setdefault(person[:3], person)
        except InputError as error:
            refusals.append(f"{person.title()}: {error}")
    sites = manifest.staying() if shared_ids else {person.site for person in named.values()}
    problems = _ask(run, sites - set(manifest.forgotten().clients))
    keys, made = id_keys(manifest), list[tuple[NamedPerson, InboxRequest]]()
    for person in named.values():
        if person.site in keys and not keys[person.site]:
            cause = next(iter(problems.values()), "it is not connected")
            refusals.append(f"{person.title()}: its site has sent no key for ids, as {cause}.")
            continue
        request = new_request(
            person.site, person.id, person.reference, keys.get(person.site), shared_ids
        )
        assert request.person is not None
        request.person.confirmed = person.id in confirmed
        request.save(run.out)
        made.append((person, request))
    try:
        problems = look_up(run, arguments)
    except Exception:  # Nothing has checked these ids.
        for _, request in made:
            request.path(run.out).unlink(missing_ok=True)
        raise
    stored = {request.name: request.person for request in read_inbox(run.out)}
    for person, request in made:
        failed = [site for site in problems if shared_ids or site == person.site]
        problem = (found := stored.get(request.name)) and found.problem
        if found and (failed or problem):
            request.path(run.out).unlink()
            cause = f"site {quoted(failed[0])}: {problems[failed[0]]}." if failed else str(problem)
            refusals.append(f"{person.title()}: {cause}")
    manifest.inbox = read_inbox(run.out)
    for flag, keyword in _KEYWORDS.items():
        refusals = [refusal.replace(flag, keyword) for refusal in refusals]
    return [f"{refusal} It is not recorded." for refusal in refusals]
