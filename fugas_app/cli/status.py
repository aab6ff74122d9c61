"""`fugas status`: show where a federation stands. It changes no file."""

from pathlib import Path

from clients.common.errors import quoted
from fugas_app import terminal
from fugas_app.operations.status import Facts, status_of
from strategies import EXACT

_DISPENSABLE = ("Purged", "Method", "Made", "Barred", "Of")


def _show(rows: list[Facts], headings: dict[str, str]) -> None:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.1f}"
        return "yes" if value is True else str(value or "")

    if used := [key for key in headings if any(row.get(key) for row in rows)]:
        cells = [[cell(row.get(key)) for key in used] for row in rows]
        terminal.show_table([[headings[key] for key in used], *cells], _DISPENSABLE)


def _as_shown(request: Facts) -> Facts:
    """Beside a verdict such as inconclusive, "done" would read as if the data were gone."""
    state = "model adopted" if request["state"] == "done" else request["state"]
    days_only = {key: (request.get(key) or "")[:10] for key in ("made", "purged")}
    days = request["days-open"]
    age = "" if days is None else f"for {days} {'day' if days == 1 else 'days'}"
    return (
        request
        | {"number": request["number"] or request["id"], "state": state, "open": age}
        | days_only
    )


def show_status(out: Path, as_json: bool) -> None:
    """Print a federation's model, clients, requests and next steps, as tables or as JSON."""
    facts = status_of(out)
    if as_json:
        terminal.emit(facts)
        return
    where = f"on the SuperLink {quoted(facts['superlink'])}" if facts["superlink"] else "simulated"
    if app := facts["app"]:
        where = f"by your own app, with {app['strategy']}"
    state = "" if facts["training-finished"] else ", and unfinished"
    made = f"Trained for {facts['rounds-trained']} rounds"
    terminal.say(f"{'An exact head' if facts['mode'] == EXACT else made}{state}; {where}.")
    if facts["current"]:
        terminal.say(
            f"Current model: {facts['current']} (SHA-256 {facts['sha256'] or 'not noted'})"
        )
    client = {"id": "Client", "state": "State", "samples": "Training samples"}
    client |= {"samples-barred": "Barred", "tracer-z": "Tracer z", "canary-z": "Canary z"}
    words = {True: "yes", False: "no", None: ""}
    rows = [row | {"provable": words[row["provable"]]} for row in facts["clients"]]
    _show(rows, client | {"provable": "Provable today"})
    for sentence in facts["advice"]:
        terminal.say(sentence)
    request = {"number": "Request", "subject": "Of", "reference": "Reference", "made": "Made"}
    request |= {key: key.title() for key in ("method", "verdict", "state", "open", "purged")}
    _show([_as_shown(row) for row in facts["requests"]], request)
    for purge in facts["purges"]:
        receipt = f" Receipt: {purge['receipt']}" if purge["receipt"] else ""
        terminal.say(purge["summary"] + receipt)
    if any(purge["receipt"] for purge in facts["purges"]):
        terminal.say("No purge reaches exports, backups, Flower's own state or the sites.")
    for problem in facts["problems"]:
        terminal.warn(problem)
    terminal.say("\n".join(facts["next"]) or "Nothing is open.")
