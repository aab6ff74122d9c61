"""Stop a command at one of its writes, as a full disk or a killed process would."""

import errno
import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from fugas_app.errors import RunError


class Killed(BaseException):
    pass


class Failure:
    """`count` changes to files succeed. Then the disk is full, or the process is dead.

    On a full disk, renaming and deleting still work. A dead process changes nothing more, so no
    `finally` tidies up after it. The kind "interrupt" is a Ctrl-C, after which all works again.
    """

    def __init__(self, kind, count):
        self.kind, self.left, self.struck = kind, count, False

    def _guarded(self, change):
        def guarded(*arguments, **keywords):
            if self.left == 0 and not (self.struck and self.kind == "interrupt"):
                self.struck = True
                if self.kind == "interrupt":
                    raise KeyboardInterrupt
                if self.kind == "kill":
                    raise Killed
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.left = max(self.left - 1, 0)
            return change(*arguments, **keywords)

        return guarded

    def _unlink(self, unlink):
        guarded = self._guarded(unlink)
        return lambda path, **how: (guarded if path.exists() else unlink)(path, **how)

    @contextmanager
    def armed(self):
        """Swallows the failure that it caused, and no other."""
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(Path, "replace", self._guarded(Path.replace)))
            if self.kind == "kill":
                stack.enter_context(mock.patch.object(Path, "rename", self._guarded(Path.rename)))
                stack.enter_context(mock.patch.object(Path, "unlink", self._unlink(Path.unlink)))
            try:
                yield self
            except (Killed, KeyboardInterrupt):
                if not self.struck:
                    raise
            except OSError as error:
                if not (self.struck and error.errno == errno.ENOSPC):
                    raise
            except RunError as error:  # It also says whether the request was recorded.
                if not (self.struck and os.strerror(errno.ENOSPC) in str(error)):
                    raise


def each_failure(out, kind, job, last=None):
    """Run the job to its end, and then from the same start with a failure at each change in turn.

    Yields after every run. With `last`, only that many of the last changes fail.
    """
    start = shutil.copytree(out, out.with_name("start"))
    with Failure(kind, 10_000).armed() as counting:
        job()
    yield
    for changes in range(10_000 - counting.left)[-(last or 0) :]:
        shutil.rmtree(out)
        shutil.copytree(start, out)
        with Failure(kind, changes).armed() as failure:
            job()
        assert failure.struck
        yield
