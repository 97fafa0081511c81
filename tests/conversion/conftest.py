import functools

import pytest

from tests.conversion.fork import Reference
from tests.conversion.made_up import write_release


@pytest.fixture(scope="session")
def made_up_release(tmp_path_factory):
    """The folder of a tiny release, by family."""
    return functools.cache(lambda family: write_release(tmp_path_factory.mktemp("release") / family))


@pytest.fixture(scope="session", params=["vicuna", "llama3"])
def family(request):
    return request.param


@pytest.fixture(scope="session")
def converted(family, made_up_release, tmp_path_factory):
    """A release whose `output` is written, in several shards."""
    reference = Reference(made_up_release(family), tmp_path_factory.mktemp(family))
    reference.convert(max_shard_size="200KB")
    return reference


@pytest.fixture(scope="session")
def authors_converted(family, shared_data, tmp_path_factory):
    """The same for a tiny checkpoint that the authors' own code wrote and ran."""
    reference = Reference(shared_data / "research-checkpoint" / family, tmp_path_factory.mktemp(family))
    reference.convert()
    return reference


@pytest.fixture
def vicuna(made_up_release, tmp_path):
    return Reference(made_up_release("vicuna"), tmp_path)
