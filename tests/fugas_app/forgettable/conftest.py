"""Flower's log is caught by `caplog`, and kept out of the way otherwise."""

import logging

import pytest


@pytest.fixture(autouse=True)
def _only_warnings(caplog):
    caplog.set_level(logging.WARNING, "flwr")
