"""Do a task's work."""

from clients.data.samples import Array
from clients.local.objectives import LocalWork, build_objective
from clients.local.state_dict import get_arrays
from clients.local.training import train
from clients.protocol.instructions import Task


def perform(kind: str, work: LocalWork, task: Task) -> tuple[list[Array], float, int]:
    """Train, and return the new arrays, the mean loss, and the number of samples processed."""
    loss, processed = train(work, build_objective(task.objective, task.options), task)
    return get_arrays(work.model), loss, processed
