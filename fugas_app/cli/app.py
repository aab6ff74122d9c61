"""The commands and their flags. Heavy imports wait until a command needs them."""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from clients.common.errors import InputError, quoted
from fugas_app import __version__
from strategies import DEFAULT_METHOD

INTERRUPTED = 130

app = typer.Typer(
    help="Federated unlearning on Flower: train, forget a client, and audit the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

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
        help="Vouch that this client no longer holds the forgotten data that it cannot find.",
    ),
]


def _version(wanted: bool) -> None:
    if wanted:
        print(f"fugas {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _overrides(sets: list[str] | None, **flags: str | None) -> dict[str, Any]:
    from fugas_app.settings.sources import parse_assignments

    given = {key: value for key, value in flags.items() if value is not None}
    for key in (key for key, value in given.items() if not value.strip()):
        raise InputError(f"--{key} is empty. Give it a value, or leave it out.")
    return parse_assignments(sets or ()) | given


@app.command()
def compare(
    source: Source = None,
    methods: Methods = None,
    seeds: Seeds = None,
    sets: Sets = None,
    out: Out = None,
    superlink: SuperLink = None,
) -> None:
    """Train once per seed, unlearn with each method, and audit the results."""
    from fugas_app.cli import commands

    commands.compare(source, _overrides(sets, methods=methods, seeds=seeds, out=out), superlink)


@app.command()
def tune(
    source: Source = None,
    methods: Methods = None,
    seeds: Seeds = "100,101",
    sets: Sets = None,
    out: Out = None,
) -> None:
    """Give every method the same small search over its main setting."""
    from fugas_app.cli.tuning import search

    search(source, _overrides(sets, seeds=seeds, out=out), methods)


@app.command()
def train(
    source: Source = None,
    sets: Sets = None,
    out: Out = None,
    superlink: SuperLink = None,
    confirmed: Confirmed = None,
) -> None:
    """Train a federation, or train it further."""
    from fugas_app.cli import commands

    commands.train(source, _overrides(sets, out=out), superlink, confirmed or ())


@app.command()
def forget(
    folder: Folder,
    clients: Annotated[
        list[str] | None, typer.Option("--client", metavar="ID", help="A client to forget.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="LABEL", help="A class to forget.")
    ] = None,
    samples: Annotated[
        list[str] | None,
        typer.Option(metavar="ID=FILE", help="A file on that client that lists samples to forget."),
    ] = None,
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"By default {DEFAULT_METHOD}.")
    ] = None,
    sets: Sets = None,
    superlink: SuperLink = None,
    reference: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The requester's reference, for the receipt.")
    ] = None,
    confirmed: Confirmed = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what it would do, and change nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove clients, classes or samples from a trained model, and write a receipt."""
    from fugas_app.cli import commands
    from fugas_app.settings.job import Target

    lists: dict[str, str] = {}
    for entry in samples or ():
        client, _, file = entry.partition("=")
        if not file or client in lists:
            raise InputError(f"--samples {quoted(entry)}: give ID=FILE, once per client.")
        lists[client] = file
    target = Target(clients=tuple(clients or ()), classes=tuple(classes or ()), sample_lists=lists)
    if as_json and not dry_run:
        raise InputError("--json goes with --dry-run. A request's receipt is JSON already.")
    request = {"target": target, "method": method, "reference": reference or None}
    job = commands.request_job(
        folder, _overrides(sets), superlink, confirmed=tuple(confirmed or ()), **request
    )
    if dry_run:
        from fugas_app.cli import previewing

        previewing.dry_run(job, as_json)
    else:
        commands.forget(job)


@app.command()
def status(folder: Folder, as_json: Json = False) -> None:
    """The current model, the clients, each request, and what to do next."""
    from fugas_app.cli import standing

    standing.status(folder, as_json)


@app.command()
def verify(folder: Folder, as_json: Json = False) -> None:
    """Check the models' hashes, the chain of receipts and the ledger."""
    from fugas_app.cli import standing

    standing.verify_folder(folder, as_json)


@app.command()
def inspect(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A source, as a node names it.")],
    source: Source = None,
    sets: Sets = None,
    client: Annotated[str, typer.Option(metavar="ID", help="For a data function.")] = "0",
    as_json: Json = False,
) -> None:
    """At a site: what is read from my files, and what is wrong with them?"""
    from fugas_app.cli import inspecting

    inspecting.inspect(data, source, _overrides(sets), client, as_json)


@app.command()
def report(folder: Folder) -> None:
    """Write DIR/report.html, with its tables and figures, from what DIR stores."""
    from fugas_app.cli import upkeep

    upkeep.report(folder)


@app.command()
def upload(
    folder: Folder,
    sets: Sets = None,
    again: Annotated[bool, typer.Option("--again", help="Also what was sent before.")] = False,
) -> None:
    """Send a stored run to W&B. The wandb.* settings say where."""
    from fugas_app.cli import upkeep

    upkeep.upload(folder, _overrides(sets), again)


@app.command()
def export(
    folder: Folder, file: Annotated[Path, typer.Argument(metavar="FILE.safetensors")]
) -> None:
    """Copy the current model to a file that loads into the plain torch module."""
    from fugas_app.cli import upkeep

    upkeep.export(folder, file)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="MODEL.safetensors")],
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The site's data, as its node names it.")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its tracer key.")] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="LABEL", help="Only this class.")
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only the samples that it lists.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Needed if the model is your own code.")
    ] = None,
    client: Annotated[
        str | None, typer.Option(metavar="ID", help="For --run, or for a data function.")
    ] = None,
    run: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A simulation, in place of data and key.")
    ] = None,
    as_json: Json = False,
) -> None:
    """At a site: does this model still carry my data?"""
    from fugas_app.cli import checking

    subject = checking.Subject(data, key, client, run, tuple(classes or ()), samples)
    checking.check(file, subject, model, as_json)


@app.command()
def purge(
    folder: Folder,
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
) -> None:
    """List, and on confirmation delete, what still carries forgotten data."""
    from fugas_app.cli.purging import purge_folder

    purge_folder(folder, lambda: yes or (sys.stdin.isatty() and typer.confirm("Delete these?")))


@app.command()
def sandbox(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where keys and logs are kept.")],
    sites: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="One entry per site. By default, three sites of digits."),
    ] = None,
) -> None:
    """Run a real federation on this machine, with TLS and node authentication, until Ctrl-C."""
    from fugas_app.cli.serving import serve

    serve(folder, sites)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def node(
    context: typer.Context,
    node_config: Annotated[str, typer.Option(metavar="TEXT|FILE", help="The client and its data.")],
    sets: Sets = None,
    check: Annotated[bool, typer.Option(help="Read the data before connecting.")] = True,
) -> None:
    """Run a site's SuperNode, quickly. Every other flag is flower-supernode's."""
    from fugas_app.cli.serving import run_node

    run_node(context.args, node_config, _overrides(sets) if check else None)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def run() -> None:
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that know only ASCII.
    try:
        app(prog_name="fugas")
    except SystemExit as end:
        if end.code == INTERRUPTED:
            print("Interrupted. Give the same command to resume.", file=sys.stderr)
        raise
    except Exception as error:
        from fugas_app.cli.display import complain
        from fugas_app.errors import explain

        if (explained := explain(error)) is None:
            raise
        complain(explained[1])
        sys.exit(explained[0])
