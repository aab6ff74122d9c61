"""The three sites on which most tests of exact heads run."""

from tests.exact_sites import (
    messy_rows,
)

ROWS = {"north": messy_rows(1, 60, "abd"), "south": messy_rows(2, 60), "west": messy_rows(3, 60)}


def without(*clients):
    return {client: rows for client, rows in ROWS.items() if client not in clients}


def stored(out):
    return {file.name: file.read_bytes() for file in (out / "site-sums").iterdir()}
