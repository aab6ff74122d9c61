"""Which operating systems the app runs on. This imports nothing of the app, which might fail."""

import platform


def unsupported_system() -> str | None:
    """Say why the app cannot run on this operating system, or return None if it can."""
    if platform.system() != "Windows":
        return None
    return (
        "FUGAS does not run on Windows, since it needs POSIX to write runs safely and to start "
        "processes. Use Linux, for example in WSL 2 or a container."
    )
