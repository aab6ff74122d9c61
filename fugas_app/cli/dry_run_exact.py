"""`fugas forget --dry-run` for an exact head: whose sums would go, and who must be there."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clients.common.errors import quoted_list
from clients.protocol.instructions import Removal
from fugas_app.jobs.exact.forgetting import earlier_receipt, sites_to_ask
from fugas_app.settings.job import Job
from fugas_app.store.manifest import Manifest
from fugas_app.store.site_sums import SiteSums
from strategies import EXACT


def exact_plan(out: Path, manifest: Manifest, job: Job, named: Removal) -> dict[str, Any]:
    """Work out how a request for the `named` clients and classes, and the job's lists, would go."""
    whole = named | Removal(samples=dict.fromkeys(job.target.sample_lists, ("unread",)))
    return {
        "already-forgotten": earlier_receipt(out, manifest, whole) is not None,
        "repeats-a-request": False,
        "method": EXACT,
        "asks": sorted(sites_to_ask(SiteSums.of(out, manifest).entries, manifest, whole)),
    }


def exact_sentences(facts: dict[str, Any]) -> Iterator[str]:
    """Put that plan into words."""
    yield f"Method: {EXACT}. The head would be solved anew from the retained sums."
    if facts["asks"]:
        yield f"Client {quoted_list(facts['asks'])} must be connected, to send sums afresh."
    else:
        yield "No site would be asked for its sums."
