"""Flower's log is caught by `caplog`, and no strategy may wait for a node."""

import logging

import pytest


@pytest.fixture(autouse=True)
def _only_warnings(caplog):
    caplog.set_level(logging.WARNING, "flwr")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    def fail(_):
        raise AssertionError("the strategy waits for a node that will not come")

    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", fail)
