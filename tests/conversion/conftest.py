import pytest

from tests.conversion.fork import Reference


@pytest.fixture(scope="session", params=["vicuna", "llama3"])
def converted(request, shared_data, tmp_path_factory):
    """A reference checkpoint whose `output` is written, in several shards."""
    reference = Reference(shared_data / "research-checkpoint" / request.param, tmp_path_factory.mktemp(request.param))
    reference.convert(max_shard_size="200KB")
    return reference


@pytest.fixture
def vicuna(shared_data, tmp_path):
    return Reference(shared_data / "research-checkpoint" / "vicuna", tmp_path)
