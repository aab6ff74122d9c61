"""The held-out error at the retained sites, and the error that a retraining must get back to."""

import math
from collections.abc import Collection, Mapping

from clients.protocol.instructions import Profile, Removal, Tally
from clients.protocol.problems import LOSS, SQUARED_ERROR
from fugas_app.audit import measures
from fugas_app.store.manifest import Manifest
from fugas_app.store.manifest_entries import Utility
from strategies.core.plan import Goal

LEARNING_CURVE, STEEPEST_CURVE = 0.15, 0.35
"""With n samples, the error goes as n to the minus this power: as a rule, and at most."""


def held_out_error(tallies: Collection[Tally]) -> float | None:
    """The share of wrong classes; or for a task without classes, the mean loss."""
    # A regression's loss is in units of the target's scale, which a retraining takes anew.
    for name in (SQUARED_ERROR, LOSS):
        if (mean := measures.held_out_mean(tallies, name)) is not None:
            return mean
    accuracy = measures.accuracy(tallies).value
    return None if accuracy is None else 1 - accuracy


def retained_part(tallies: Mapping[str, Tally], barred: Removal) -> dict[str, Tally]:
    """Keep only the tallies' counts and means, and only for the sites and classes that stay."""
    return {
        client: Tally(
            keep={name: hits for name, hits in tally.keep.items() if name not in barred.classes},
            means=tally.means,
        )
        for client, tally in tallies.items()
        if client not in barred.clients
    }


def goal_of(tallies: Collection[Tally], samples_then: int, samples_now: int) -> Goal | None:
    """Aim at the error in these tallies, as it would be after a training on fewer samples."""
    if (error := held_out_error(tallies)) is None:
        return None
    margin, noise = 0.015 * abs(error), 0.015 * abs(error)
    if not any(tally.means for tally in tallies):
        margin, noise = 0.005, math.sqrt(error * (1 - error) / measures.accuracy(tallies).total)
    fewer = max(samples_then / max(samples_now, 1), 1)
    usual, most = (abs(error) * (fewer**power - 1) for power in (LEARNING_CURVE, STEEPEST_CURVE))
    return Goal(error + usual, margin, noise + most - usual)


def note_utility(
    manifest: Manifest, tallies: Mapping[str, Tally] | None, profiles: Collection[Profile]
) -> None:
    """Take the `tallies` of a full training as the goal, if given, and drop forgotten data's."""
    if tallies is not None:
        samples = sum(profile.count("keep") for profile in profiles)
        manifest.utility = Utility(tallies=dict(tallies), samples=samples)
    if manifest.utility is not None:
        named = {name for tally in manifest.utility.tallies.values() for name in tally.keep}
        dropped = named - set(manifest.form.classes or named)
        gone = manifest.requested() | Removal(classes=tuple(dropped))
        manifest.utility.tallies = retained_part(manifest.utility.tallies, gone)


def goal_for(
    manifest: Manifest, present: Mapping[str, Tally], barred: Removal, profiles: Collection[Profile]
) -> Goal | None:
    """The goal of a retraining. A run with no record of its utility takes its `present` model's."""
    if manifest.utility is None:
        samples = sum(profile.count("all") for profile in profiles)
        manifest.utility = Utility(tallies=retained_part(present, Removal()), samples=samples)
    tallies = retained_part(manifest.utility.tallies, barred)
    kept = sum(profile.count("keep") for profile in profiles)
    return goal_of(tallies.values(), manifest.utility.samples, kept)
