"""The `fugas` command: what it checks before Flower starts, and what it shows."""


def main() -> None:
    from fugas_app.cli.app import run

    run()
