"""`fugas clean`: delete caches and temporary folders, or what a SuperLink's database has kept."""

import sqlite3
from contextlib import closing
from pathlib import Path

from clients.common.errors import InputError
from clients.exact.cache import delete_all_caches
from fugas_app import terminal
from fugas_app.launch.processes import delete_abandoned_folders

_PASSING = (
    *("message", "message_ins", "message_res", "task_message", "task_logs"),
    *("objects", "object_children", "run_objects"),
    *("object_push_sessions", "object_push_session_roots", "object_push_session_pending"),
)
"""Flower's tables of messages, of the arrays in them, and of the runs' logs."""


def clean_database(file: Path) -> None:
    """Delete all messages and logs, and write the file anew with nothing else changed.

    Afterwards the file has no write-ahead log beside it, and only its owner can read it.
    """
    if not file.is_file():
        raise InputError(f"{file} does not exist. Name the file of the SuperLink's --database.")
    try:
        with closing(sqlite3.connect(file, timeout=0, isolation_level=None)) as base:
            tables = {name for (name,) in base.execute("SELECT name FROM sqlite_master")}
            if not {"node", "run", "objects"} <= tables:
                raise InputError(f"{file} is not a SuperLink's database.")
            # This takes in the write-ahead log, and fails while anyone else has the file open.
            base.execute("PRAGMA journal_mode = DELETE")
            file.chmod(0o600)
            deletions = "".join(f"DELETE FROM {name};" for name in _PASSING if name in tables)
            base.executescript(f"PRAGMA temp_store = MEMORY; BEGIN; {deletions} COMMIT; VACUUM;")
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(f"{file} is in use. Stop the SuperLink first.") from None
        raise InputError(f"cannot clean {file}: {error}.") from None
    except OSError as error:
        raise InputError(f"cannot clean {file}: {error.strerror}.") from None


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
