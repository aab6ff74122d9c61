"""A task, with who gets it and the models that go with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from flwr.common import Parameters, ndarrays_to_parameters

from clients.protocol.instructions import Profile, Task, derive_seed
from strategies.core.updates import Weights


@dataclass(frozen=True)
class Assignment:
    """A task for every client that has data in the task's part."""

    task: Task
    start: Weights | None = None
    """Where local training starts, if not at the global model."""
    references: Mapping[str, Weights] = field(default_factory=dict)
    """Further models for the objective, by name."""
    clients: Sequence[str] | None = None
    """If given, only these clients."""

    def parameters(self, current: Parameters) -> Parameters:
        """Join the starting weights and the reference models into what the client is sent."""
        start = current if self.start is None else ndarrays_to_parameters(self.start)
        extra = ndarrays_to_parameters([a for model in self.references.values() for a in model])
        return Parameters([*start.tensors, *extra.tensors], current.tensor_type)

    def recipients(
        self, profiles: Mapping[str, Profile], most: int | None, *draw: int | str
    ) -> list[str]:
        """List the clients that get this task.

        If `most` is set, that many retained clients are sampled, with `draw` as the seed.
        """
        named = profiles.keys() if self.clients is None else set(self.clients)
        able = [
            c for c, profile in profiles.items() if c in named and profile.count(self.task.part)
        ]
        if self.task.part == "forget" or most is None:
            return able
        return sorted(sorted(able, key=lambda client: derive_seed(*draw, "sample", client))[:most])
