"""What a request's verdict leaves open, as codes, each with its words for two readers.

The operator's sentence goes into the receipt, and may name clients. The certificate's names nobody.
"""

from typing import Any, NamedTuple

from clients.common.errors import quoted, quoted_list

Finding = dict[str, Any]
"""A `code` of the catalogue, and the facts that its sentences need."""


class Wording(NamedTuple):
    """A finding's sentence for the operator, and for the certificate if it concerns its reader."""

    operator: str
    certificate: str | None = None


CATALOGUE = {
    # Causes to doubt a verdict that would otherwise be certain.
    "copies-found": Wording(
        "Client {clients} holds some of the same samples as client {client}, and they stay in the "
        "model.",
        "Another site holds some of the same records, and the model still learns from those.",
    ),
    "vouched": Wording(
        "Client {clients} could not find all data that was to be forgotten. That it holds none, "
        "under other names or values, rests on the operator's word.",
        "That no site still holds removed records in another form rests on the operator's word.",
    ),
    "outlived": Wording(
        "A trace of the data of request {request} outlived a retraining, and was not looked for "
        "again. Find how it got back in, and make that request again.",
        "A test found signs of some of this data after an earlier retraining, and was not redone.",
    ),
    "shaped-totals": Wording(
        "Forgotten data may have shaped how client {client} reads its other samples: {reason}.",
        "This data may have shaped the way in which a site prepares its other records.",
    ),
    "starting-point": Wording(
        "Whatever the first weights had learnt of this data remains. If they never saw it, say so "
        "with {way}.",
        "The model began from a starting point that the operator supplied. Whatever that had "
        "learnt of this data is not removed.",
    ),
    # What the new model was made from.
    "pretrained": Wording(
        "That the first weights never saw this data is the operator's word.",
        "That the model's starting point never saw this data is the operator's word.",
    ),
    "base-model": Wording(
        "The base model {name}, at revision {revision}, is not covered.",
        "The model builds on the public model {name}. Whatever that learnt is not covered.",
    ),
    "column-scales": Wording(
        "The coarse centre and scale of the columns, or of the target, were taken before this "
        "request, and stay.",
        "Rough figures for the typical size of each value were worked out before the request, and "
        "may reflect this data. They stay in the model.",
    ),
    "column-kinds": Wording(
        "The columns' encoding and any list of classes were agreed before, and some of that stays, "
        "since a site was away, or the settings or the model fix it.",
        "The way in which values and labels are coded was agreed before the request, and stays.",
    ),
    "uncleared-state": Wording(
        "The strategy's {names} could not be cleared, and may have kept something of an earlier "
        "attempt.",
        "The operator's training program may have carried something over from an earlier try.",
    ),
    "trained-unseen": Wording(
        "The old model was trained without FUGAS. The sites that stay were taken to be {clients}. "
        "Delete your own copies of the old model.",
        "The earlier model was trained before this record began. Copies of it that the operator "
        "keeps elsewhere are not covered.",
    ),
    "privacy-budget": Wording(
        "The app trains with differential privacy, and these {count} rounds have spent of its "
        "privacy budget, as any others do."
    ),
    "running-statistics": Wording(
        "The arrays {names} have no sums, being statistics or whole numbers. Only the rounds of "
        "repair have changed them.",
        "Some of the model's numbers, such as running averages, were not corrected directly.",
    ),
    "assumed-recipe": Wording(
        "The settings of early trainings were not stored, so a later one's were replayed."
    ),
    "told-poison": Wording(
        "The method was told which samples were poisoned, which only the audit should know."
    ),
    # What the audit could not see.
    "evidence-only": Wording(
        "The audit is evidence, not a guarantee. It has no retrained model to compare with."
    ),
    "canaries": Wording(
        "Canaries are made-up samples. They show whether what a client taught is still in the "
        "model, and do not test any one of its real samples."
    ),
    "looks": Wording(
        "Each attempt is a chance to pass by luck, so the verdict's bounds allow for {count}."
    ),
    "not-measured": Wording(
        "No client could score the forgotten data, so forgetting itself was not measured.",
        "The new model was not tested on all of this data, which was not available for a test.",
    ),
    "partly-measured": Wording(
        "Client {clients} had deleted some of the data, or was away, so that was not scored.",
        "Some records could not be tested, since they had been deleted or their site was away.",
    ),
    "no-planted-test": Wording(
        "No tracer and no canaries speak for this data, so much of what the model memorised could "
        "go unseen.",
        "No test signal had been planted in the data, so tests could miss much of what is left.",
    ),
    "weak-test": Wording("{reason}", "One of the tests could not speak for all of this data."),
    "earlier-seen": Wording(
        "The data of request {request} shows in this model. Make that request again."
    ),
    "earlier-unread": Wording(
        "The data of request {request} could not be looked for in this model. A site that has left "
        "can do that itself, with fugas check. For samples or a class, that needs the tracer."
    ),
    # How the model serves those who stay.
    "utility-fell": Wording("The new model serves the retained clients less well. {reason}"),
    "utility-unknown": Wording(
        "No retained client reported a held-out score, so harm to them was not checked."
    ),
    "state-lost": Wording(
        "The sites no longer had the state that belongs to the old model, such as personal layers. "
        "Its score was therefore left out, and a fall in utility could go unnoticed."
    ),
    "without": Wording(
        "On the operator's order, the model was trained without client {clients}, and its utility "
        "there was not measured."
    ),
    "missed-rounds": Wording(
        "Client {clients} missed rounds, so the model may serve it less well."
    ),
    # What lies outside the model.
    "unmatched": Wording(
        "At client {clients}, {count:,} listed names matched no sample, and were taken as deleted. "
        "If they were mistyped, those samples are still used.",
        "Some names on the site's list matched no record, and were taken as deleted. If they were "
        "mistyped, those records are still used.",
    ),
    "twins": Wording(
        "At client {clients}, {count:,} listed rows have the same values as rows with other ids. "
        "Those rows stay.",
        "Other records at the site have the same values as listed ones, and are still used.",
    ),
    "copies": Wording(
        "Copies of the same samples at another client are not covered, and could go unnoticed."
    ),
    "repartitioned": Wording(
        "The sites have trained with num-partitions={first}, and then with {second}. If the app "
        "divides its data by that number, a leaving site's samples have gone to other sites.",
        "The records may have been shared out anew, so that other sites now hold some of them.",
    ),
    "own-filter": Wording(
        "Each round's training called kept_rows. That it used no other rows rests on the app.",
        "That the site's own program trains only on the records that remain is not checked.",
    ),
    "app-state": Wording(
        "What the app keeps in files, or elsewhere outside the arrays, the strategy and "
        "context.state, is not covered.",
        "Whatever the sites keep beside the shared model is not covered.",
    ),
    "subtraction": Wording(
        "Whoever kept an earlier model, as any site can, learns much of what this data added by "
        "subtracting it from a later one.",
        "Anyone who kept an earlier model, as a site can, may learn much of what this data added "
        "by comparing it with the new one.",
    ),
    "trusts-sites": Wording(
        "The head is that of each site's data when it last sent its sums, at {oldest} or later. It "
        "trusts the sites to have summed what they say.",
        "The calculation trusts each site to have added up what it says it did.",
    ),
    "pooled": Wording("The clients are shares of one data set. The others' shares are as given."),
    "earlier-totals": Wording(
        "The old sums less the new show the forgotten samples. Delete backups of the old.",
        "Anyone who kept a site's earlier totals, as in a backup, can learn much about the removed "
        "records by comparing them with the new ones.",
    ),
    "site-cache": Wording(
        "A site that has left must delete its cache of features itself, with fugas clean.",
        "The site must itself delete the working copy that it made of its data.",
    ),
    # Only an upgraded receipt has these, beside the sentences that it was issued with.
    "earlier-release": Wording(
        "", "An earlier release of the software did this work, and checked and recorded less."
    ),
    "further-limits": Wording(
        "", "The operator's receipt has further reservations, which may name others. Ask for them."
    ),
}


def finding(code: str, **facts: Any) -> Finding:
    """Make a finding. The facts `clients` and `names` are collections of names."""
    listed: Finding = {key: sorted(facts[key]) for key in ("clients", "names") if key in facts}
    return {"code": code, **facts, **listed}


def _filled(template: str, found: Finding) -> str:
    facts: Finding = {key: quoted(found[key]) for key in ("client", "name") if key in found}
    facts |= {key: quoted_list(found[key]) for key in ("clients", "names") if found.get(key)}
    return template.format_map(found | facts)


def for_operator(found: Finding) -> str:
    """Give a finding's sentence for the receipt."""
    return _filled(CATALOGUE[found["code"]].operator, found)


def for_certificate(found: Finding) -> str | None:
    """Give a finding's sentence for the one who asked, if it concerns them."""
    template = CATALOGUE[found["code"]].certificate
    return template and _filled(template, found)
