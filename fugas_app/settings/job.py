"""What a command asks the ServerApp to do."""

from typing import Literal

from pydantic import Field

from clients.protocol.base_models import Section
from fugas_app.settings.keys import Settings


class RequestSpec(Section):
    """What a request names. Samples are named by client id and the list's path on that client."""

    clients: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    sample_lists: dict[str, str] = {}
    person: bool = Field(default=False, exclude_if=lambda person: not person)
    """Whether it is for one person, whose id only the request's file has, and only encrypted."""

    def __bool__(self) -> bool:
        return bool(self.clients or self.classes or self.sample_lists or self.person)


class Job(Section):
    """One command with all its input, as it is handed to the ServerApp."""

    command: Literal["compare", "train", "forget"]
    settings: Settings
    target: RequestSpec = RequestSpec()
    method: str | None = None
    until_forgotten: bool = False
    """Whether to go on to the default method, unless the named one ends `forgotten`."""
    without: tuple[str, ...] = ()
    """The retained clients that a retraining is to do without."""
    keep_old: bool = False
    """Whether the old models stay, even once the data is shown to be gone."""
    record_only: bool = False
    """Whether the sites only look up what the requests name, and the model stays as it is."""
    awaited: tuple[str, ...] | None = None
    """If the command knows which sites the job needs: those. With none, no node is started."""
    reference: str | None = None
    """The requester's own reference, such as a ticket number, for the receipt."""
    new_inbox_name: str | None = None
    """The inbox file that this very command wrote. It is deleted if the request is a mistake."""
    confirmed: tuple[str, ...] = ()
    """The clients for which the operator vouches that they hold no forgotten data."""
    superlink: str | None = None
    tls: bool = False
    """Whether that SuperLink uses TLS, without which Flower authenticates no node."""
    report: bool = True
    in_process: bool = False
    reuse: str | None = None
    """A comparison whose pretrainings and Retrains serve this one."""
    redo: tuple[str, ...] = ()

    @property
    def needs_nodes(self) -> bool:
        """False if the folder has all that it needs, as for a client that leaves an exact head."""
        if self.awaited is not None:
            return bool(self.awaited)
        only_clients = self.target and self.target == RequestSpec(clients=self.target.clients)
        return not (self.settings.is_exact and only_clients)
