import pytest


@pytest.fixture
def samples(shared_data):
    return shared_data / "format-samples"
