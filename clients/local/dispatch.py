"""Do each kind of work that the protocol knows."""

from functools import singledispatch
from typing import NamedTuple

from clients.data.samples import Array
from clients.local.input_moments import input_moments
from clients.local.objectives import LocalWork, build_objective
from clients.local.state_dict import get_arrays
from clients.local.training import train
from clients.protocol.instructions import Task
from clients.protocol.work import LocalTraining, Survey, Work


class Outcome(NamedTuple):
    """The arrays to send back, the mean loss, and the number of samples processed."""

    arrays: list[Array]
    loss: float
    processed: int


@singledispatch
def perform(kind: Work, work: LocalWork, task: Task) -> Outcome:
    """Do a task with the function that is registered for its kind of work."""
    raise NotImplementedError(type(kind).__name__)


@perform.register
def _train(kind: LocalTraining, work: LocalWork, task: Task) -> Outcome:
    loss, processed = train(work, build_objective(task.objective, task.options), task)
    return Outcome(get_arrays(work.model), loss, processed)


@perform.register
def _survey(kind: Survey, work: LocalWork, task: Task) -> Outcome:
    surveyed = work.samples.shuffled(work.generator)[: kind.most_samples]
    moments, loss = input_moments(work.model, surveyed.in_order(task.batch_size), work.problem)
    return Outcome(moments, loss, len(surveyed))
