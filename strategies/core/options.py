"""What a method declares about its settings."""

from typing import ClassVar, NamedTuple

from clients.protocol.base_models import Section


class Options(Section):
    """A method's settings. Subclass it with typed fields and their defaults."""

    variant_only: ClassVar[bool] = False
    """If set, they can be changed only after an @, so the bare name always means the same."""


class Search(NamedTuple):
    """The main setting, and the values that `fugas tune` tries for it."""

    key: str
    values: tuple[float, ...]
