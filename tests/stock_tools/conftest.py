import pytest

from tests.hub_stand_in import hub_stand_in


@pytest.fixture
def hub(tmp_path):
    with hub_stand_in(tmp_path / "hub-cache") as stand_in:
        yield stand_in
