"""The flags of the commands on a federation's record. `app.py` registers them."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from clients.common.errors import InputError
from fugas_app.cli.flags import Folder, Json


def status(folder: Folder, as_json: Json = False) -> None:
    """The current model, the clients, each request, and what to do next."""
    from fugas_app.cli.status import show_status

    show_status(folder, as_json)


def purge(
    folder: Folder,
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
) -> None:
    """List, and on confirmation delete, what still carries forgotten data."""
    from fugas_app.cli.purge import purge_folder

    purge_folder(folder, lambda: yes or (sys.stdin.isatty() and typer.confirm("Delete these?")))


def certificate(
    folder: Folder,
    request: Annotated[
        str, typer.Option(metavar="N", help="Its number or id, as fugas status shows it.")
    ],
    out: Annotated[Path, typer.Option(metavar="NAME", help="Writes NAME.html and NAME.json.")],
) -> None:
    """Write a page, and its signed copy, for the one who made a request."""
    from fugas_app.cli.verify import write_certificate

    write_certificate(folder, request, out)


def verify(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR|FILE.json", help="A run's folder, or a certificate.")
    ],
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For a certificate: the run's signing.pub.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE|DIR", help="Is this the certified model?")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a certificate's signature, or a run's models, receipts and ledger."""
    if key is not None:
        from fugas_app.cli.verify import verify_signed

        verify_signed(folder, key, model, as_json)
    elif model is not None or folder.is_file():
        raise InputError(
            "to check a certificate, give its .json file, and the operator's public key with "
            "--key signing.pub."
        )
    else:
        from fugas_app.cli.verify import verify_folder

        verify_folder(folder, as_json)
