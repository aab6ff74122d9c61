"""An exact head that has been solved."""

import pytest

from tests.exact_sites import (
    ExactSites,
)
from tests.fugas_app.exact.three_sites import ROWS


@pytest.fixture
def sites(tmp_path):
    sites = ExactSites(tmp_path / "sites", ROWS)
    sites.train()
    return sites
