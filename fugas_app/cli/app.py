"""The commands and their flags. Heavy imports wait until a command needs them."""

import io
import signal
import sys
from itertools import repeat
from pathlib import Path
from typing import Annotated

import typer
import typer.core

from clients.common.errors import InputError
from fugas_app import __version__
from fugas_app.cli.flags import (
    Classes,
    Clients,
    Confirmed,
    Folder,
    InProcess,
    Json,
    Methods,
    Names,
    Out,
    Reuse,
    Samples,
    Seeds,
    Sets,
    Source,
    SuperLink,
    overrides,
)
from fugas_app.cli.record_commands import certificate, purge, status, verify
from fugas_app.errors import TRACE_FOUND
from strategies import DEFAULT_METHOD

INTERRUPTED = 130

typer.core.HAS_RICH = False  # Or typer escapes its plain help for rich, and prints "\[required]".
app = typer.Typer(
    help="Federated unlearning on Flower: train, forget a client, and audit the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


@app.command()
def compare(
    source: Source = None,
    methods: Methods = None,
    seeds: Seeds = None,
    sets: Sets = None,
    out: Out = None,
    superlink: SuperLink = None,
    clients: Clients = None,
    classes: Classes = None,
    samples: Samples = None,
    then: Annotated[
        list[str] | None,
        typer.Option(metavar="client:ID|class:LABEL|samples:ID=N%", help="A further request."),
    ] = None,
    reuse: Reuse = None,
    redo: Annotated[
        list[str] | None, typer.Option(metavar="METHOD", help="Run this method again.")
    ] = None,
    names: Names = None,
    in_process: InProcess = False,
) -> None:
    """Train once per seed, unlearn with each method, and audit the results."""
    from fugas_app.operations import commands

    values = overrides(sets, methods=methods, seeds=seeds, out=out, names=names, then=then)
    values |= overrides(None, forget=clients, forget_classes=classes, forget_samples=samples)
    commands.compare(
        source, values, reuse, superlink=superlink, redo=redo or (), in_process=in_process
    )


@app.command()
def tune(
    source: Source = None,
    methods: Methods = None,
    seeds: Seeds = "100,101",
    sets: Sets = None,
    out: Out = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to try. Repeat for more keys."),
    ] = None,
    clients: Clients = None,
    classes: Classes = None,
    samples: Samples = None,
    reuse: Reuse = None,
    in_process: InProcess = False,
) -> None:
    """Search each method's settings for the result nearest to Retrain."""
    from fugas_app.operations.tuning import parse_grid, search

    values = overrides(sets, seeds=seeds, out=out)
    values |= overrides(None, forget=clients, forget_classes=classes, forget_samples=samples)
    labels = [label.strip() for label in (methods or "").split(",") if label.strip()]
    search(source, values, labels, parse_grid(grid or ()), reuse, in_process)


@app.command()
def train(
    source: Source = None,
    sets: Sets = None,
    out: Out = None,
    superlink: SuperLink = None,
    confirmed: Confirmed = None,
    in_process: InProcess = False,
) -> None:
    """Train a federation, or train it further."""
    from fugas_app.operations import commands

    commands.train(
        source,
        overrides(sets, out=out),
        superlink,
        confirmed=confirmed or (),
        in_process=in_process,
    )


@app.command()
def forget(
    folder: Folder,
    clients: Clients = None,
    classes: Classes = None,
    samples: Samples = None,
    person: Annotated[
        list[str] | None,
        typer.Option(metavar="SITE=ID|ID", help="A person, by their id in the run's id column."),
    ] = None,
    people: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A table with the columns id, reference and maybe site."),
    ] = None,
    record_only: Annotated[
        bool, typer.Option("--record-only", help="Bar the data now, and retrain later.")
    ] = False,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"By default {DEFAULT_METHOD}, which is certain."),
    ] = None,
    sets: Sets = None,
    superlink: SuperLink = None,
    references: Annotated[
        list[str] | None,
        typer.Option(
            "--reference", metavar="TEXT", help="Such as a ticket. One, or one per --person."
        ),
    ] = None,
    confirmed: Confirmed = None,
    in_process: InProcess = False,
    until_forgotten: Annotated[
        bool,
        typer.Option("--until-forgotten", help="Unless --method ends forgotten, go on to retrain."),
    ] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="SITE", help="Retrain without this retained site, if it is away."),
    ] = None,
    keep_old: Annotated[
        bool, typer.Option("--keep-old", help="Do not purge the old models afterwards.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what it would do, and change nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove people, clients, classes or samples. With none named, honour all open requests."""
    from fugas_app.operations import commands
    from fugas_app.operations.people import forget_people
    from fugas_app.settings.job import RequestSpec
    from fugas_app.settings.people_list import named_in
    from fugas_app.settings.requests import sample_lists

    target = RequestSpec(
        clients=tuple(clients or ()),
        classes=tuple(classes or ()),
        sample_lists=sample_lists(samples or ()),
    )
    if as_json and not dry_run:
        raise InputError("--json goes with --dry-run. A request's receipt is JSON already.")
    reference, *further = references or [""]
    if further and (people or 1 + len(further) != len(person or ())):
        raise InputError("give one --reference, or one for each --person, in the same order.")
    request = {"target": target, "method": method, "reference": reference or None}
    job = commands.request_job(
        folder,
        overrides(sets),
        superlink,
        confirmed=confirmed or (),
        in_process=in_process,
        until_forgotten=until_forgotten,
        without=without or (),
        keep_old=keep_old,
        record_only=record_only,
        **request,
    )
    entries = zip(
        [*(person or ())], [reference, *further] if further else repeat(reference), strict=False
    )
    named = [one for entry, own in entries for one in named_in([entry], own)]
    named += [one for file in people or () for one in named_in(file, reference)]
    if dry_run:
        from fugas_app.cli.dry_run import show_dry_run

        show_dry_run(job, as_json, named)
    elif forget_people(job, named) if named else commands.forget(job):
        raise typer.Exit(TRACE_FOUND)


for _command in (status, purge, certificate, verify):
    app.command()(_command)


@app.command()
def inspect(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A source, as a node names it.")],
    source: Source = None,
    sets: Sets = None,
    client: Annotated[
        str, typer.Option(metavar="ID", help="Of a run's folder, or a function.")
    ] = "0",
    names: Annotated[
        bool, typer.Option("--names", help="List the training samples' names.")
    ] = False,
    as_json: Json = False,
) -> None:
    """At a site: what is read from my files, and what is wrong with them?"""
    from fugas_app.cli.inspect import inspect

    inspect(data, source, overrides(sets), client, as_json, names)


@app.command()
def report(
    folder: Folder,
    others: Annotated[
        list[Path] | None, typer.Argument(metavar="[DIR]...", help="Comparisons to set beside it.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For a joint report.")] = None,
    names: Names = None,
) -> None:
    """Write report.html, with its tables and figures, from what is stored."""
    from fugas_app.cli.report import report, report_several

    if others or out:
        report_several([folder, *(others or ())], out, names or ())
    else:
        report(folder, names or ())


@app.command()
def upload(
    folder: Folder,
    sets: Sets = None,
    again: Annotated[bool, typer.Option("--again", help="Also what was sent before.")] = False,
) -> None:
    """Send a stored run to W&B. The wandb.* settings say where."""
    from fugas_app.cli.report import upload

    upload(folder, overrides(sets), again)


@app.command()
def export(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE.safetensors")],
    method: Annotated[
        str | None, typer.Option(help="Of a comparison: a method, or original.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="If it has several.")] = None,
    stage: Annotated[str | None, typer.Option(help="By default, after any recovery.")] = None,
    request: Annotated[int | None, typer.Option(help="Its number, if it has several.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Even while a request is open.")] = False,
) -> None:
    """Copy a model to a file that loads into the plain torch module."""
    from fugas_app.cli.export import ModelChoice, export

    export(folder, file, ModelChoice(method, seed, stage, request), force)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="MODEL.safetensors")],
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The site's data. Canaries need none.")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its secret key.")] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="LABEL", help="Only this class.")
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only the samples that it lists.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Needed if the model is your own code.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Needed if the task is your own code.")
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
    from fugas_app.cli.check import CheckedData, check

    subject = CheckedData(data, key, client, run, tuple(classes or ()), samples, task)
    if check(file, subject, model, as_json):
        raise typer.Exit(TRACE_FOUND)


@app.command()
def clean(
    database: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Clean a stopped SuperLink's instead.")
    ] = None,
) -> None:
    """Delete this user's cached features, and the temporary folders of killed commands."""
    from fugas_app.cli.clean import clean

    clean(database)


@app.command()
def sandbox(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where keys and logs are kept.")],
    sites: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="One entry per site. By default, three sites of digits."),
    ] = None,
) -> None:
    """Run a real federation on this machine, with TLS and node authentication, until Ctrl-C."""
    from fugas_app.cli.node import serve

    serve(folder, sites)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def node(
    context: typer.Context,
    node_config: Annotated[str, typer.Option(metavar="TEXT|FILE", help="The client and its data.")],
    sets: Sets = None,
    check: Annotated[bool, typer.Option(help="Read the data before connecting.")] = True,
) -> None:
    """Run a site's SuperNode, quickly. Every other flag is flower-supernode's."""
    from fugas_app.cli.node import run_node

    run_node(context.args, node_config, overrides(sets) if check else None)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def run() -> None:
    """Run the command line, and turn any error into one message and an exit status."""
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
        from fugas_app.errors import explain_any
        from fugas_app.terminal import complain

        exit_status, message = explain_any(error)
        complain(message)
        sys.exit(exit_status)
