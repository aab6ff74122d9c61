"""Three real sites, each with a table that is wide enough for canaries, and with a fixed key."""

from clients.data.site_key import SiteKey
from tests.grids import DeployedGrid
from tests.support import blobs, write_table


def write_keyed_sites(folder):
    for seed, client in enumerate("xyz"):
        write_table(folder / f"{client}.csv", *blobs(list("abcd"), seed, width=60))
        (folder / f"{client}.key").write_text(SiteKey.simulated(0, client).secret.hex())


def nodes_in(folder):
    files = {"data": "csv", "tracer-key": "key"}
    return DeployedGrid(
        [{"client-id": c} | {k: str(folder / f"{c}.{e}") for k, e in files.items()} for c in "xyz"]
    )
