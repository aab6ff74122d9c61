"""Tests how often the server looks for a simulation's replies."""

from types import SimpleNamespace

import pytest
from flwr.common import GetPropertiesIns

from fugas_app.federation import transport
from tests.grids import SimulatedGrid


@pytest.mark.parametrize(
    ("tasks", "seconds", "cores", "most_looks"),
    [(10, 4, 2, 400), (100, 0.05, 2, 80), (10, 1, 16, 52)],
)
def test_looks_are_few_while_tasks_queue_and_the_last_reply_is_seen_at_once(
    monkeypatch, tasks, seconds, cores, most_looks
):
    grid, now, looks = SimulatedGrid(1), [0.0], []
    pull, grid.pause = grid.pull_messages, 0.02

    def finished(names):
        looks.append(now[0])
        return pull([name for name in names if (int(name) // cores + 1) * seconds <= now[0]])

    clock = SimpleNamespace(monotonic=lambda: now[0], sleep=lambda s: now.append(now.pop() + s))
    monkeypatch.setattr(grid, "pull_messages", finished)
    monkeypatch.setattr(transport, "time", clock)
    monkeypatch.setattr(transport.os, "cpu_count", lambda: cores)
    questions = [(next(iter(grid.configs)), GetPropertiesIns({}))] * tasks
    transport.Transport(grid).exchange(questions, timeout=100)
    assert looks[-1] == pytest.approx(-(-tasks // cores) * seconds, abs=0.021)
    assert len(looks) <= most_looks
