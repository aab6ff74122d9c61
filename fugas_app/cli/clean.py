"""`fugas clean`: delete the copies of data that lie outside any run's folder."""

from pathlib import Path

from clients.exact.cache import delete_all_caches
from fugas_app import terminal
from fugas_app.launch.database import clean_database
from fugas_app.launch.temporary import delete_abandoned_folders


def clean(database: Path | None) -> None:
    """Clean a SuperLink's `database`, or else this user's caches and temporary folders."""
    if database is not None:
        clean_database(database)
        terminal.say(
            f"{database} holds no messages and no logs any more, and still knows its nodes. Delete "
            "its older backups."
        )
        return
    deleted = [*delete_abandoned_folders(), *delete_all_caches()]
    for path in deleted:
        terminal.say(f"Deleted {path}.")
    if not deleted:
        terminal.say("There is no cache of features, and no abandoned temporary folder.")
