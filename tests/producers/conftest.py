import os

import pytest


@pytest.fixture(autouse=True)
def _asked_for():
    """These tests run the producers themselves, and download a model."""
    if not os.environ.get("PACKMUL_TEST_PRODUCERS"):
        pytest.skip("needs PACKMUL_TEST_PRODUCERS")
