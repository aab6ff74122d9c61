"""What the histories share."""

import logging

import pytest


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of the trained runs from which histories begin."""
    return tmp_path_factory.mktemp("trained")


@pytest.fixture(autouse=True)
def _without_flowers_log(caplog):
    caplog.set_level(logging.ERROR, "flwr")
