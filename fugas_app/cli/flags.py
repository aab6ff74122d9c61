"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from clients.common.errors import InputError

Source = Annotated[
    str | None, typer.Argument(metavar="[PRESET|FILE.toml]", help="Where the settings come from.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run.")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="The folder to write or resume.")]
Seeds = Annotated[str | None, typer.Option(metavar="0,1,2", help="The seeds to run.")]
Methods = Annotated[
    str | None,
    typer.Option(metavar="A,B|all", help="Names, name@key=value variants, or module:Class."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SuperLink = Annotated[
    str | None, typer.Option(metavar="NAME", help="A SuperLink from Flower's configuration.")
]


Confirmed = Annotated[
    list[str] | None,
    typer.Option(
        "--confirm-absent",
        metavar="ID",
        help="Vouch that this person's rows, or those that this client cannot find, were deleted.",
    ),
]
Clients = Annotated[
    list[str] | None, typer.Option("--client", metavar="ID", help="A client to forget.")
]
Classes = Annotated[
    list[str] | None, typer.Option("--class", metavar="LABEL", help="A class to forget.")
]
Samples = Annotated[
    list[str] | None,
    typer.Option(metavar="ID=FILE|N%", help="That client's list of samples to forget, or a share."),
]
Names = Annotated[
    list[str] | None,
    typer.Option("--name", metavar='"METHOD as NAME"', help="A name for tables and figures."),
]
Reuse = Annotated[
    Path | None,
    typer.Option("--from", metavar="DIR", help="Reuse this comparison's pretraining and Retrains."),
]
InProcess = Annotated[
    bool, typer.Option("--in-process", help="Without Ray: quick to start, and on one core.")
]


def overrides(sets: list[str] | None, **flags: str | list[str] | None) -> dict[str, Any]:
    """Merge the `--set` assignments and the flags that were given into one dict of settings."""
    from fugas_app.settings.loading import parse_assignments

    given = {k.replace("_", "-"): value for k, value in flags.items() if value not in (None, [])}
    for key, value in given.items():
        if isinstance(value, str) and not value.strip():
            raise InputError(f"--{key} is empty. Give it a value, or leave it out.")
    return parse_assignments(sets or ()) | given
