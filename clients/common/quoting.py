"""Whether a message may quote a site's data. What a server or a log keeps outlives a request."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from clients.common.errors import quoted

_MAY_QUOTE = ContextVar("may_quote_data", default=True)


@contextmanager
def data_unquoted() -> Iterator[None]:
    """Within this block, messages say where a cell or an id is, and not what it is."""
    token = _MAY_QUOTE.set(False)
    try:
        yield
    finally:
        _MAY_QUOTE.reset(token)


def may_quote_data() -> bool:
    """Tell whether messages go only to whoever gave the command at the site."""
    return _MAY_QUOTE.get()


def quoted_data(value: object, instead: str) -> str:
    """Quote a cell or an id, or return the words `instead` if the message will be kept."""
    return quoted(value) if may_quote_data() else instead
