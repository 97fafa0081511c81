import pytest

import transformers_vilamr as vilamr
from tests.curation.scripted import KEY, name_of, rows, script
from tests.generation.mock_endpoint import MockEndpoint


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("VILAMR_API_KEY", KEY)
    with MockEndpoint() as server:
        server.respond = script()
        server.calls = lambda: sorted(map(name_of, server.requests))
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(server, out):
    """Curates into `out`. Afterwards the server holds this run's requests alone."""

    def run(examples=None, endpoint=None, **options):
        server.requests.clear()
        settings = {"url": server.url, "model": "mock", "max_retries": 1, "verify_media": False} | (endpoint or {})
        summary = vilamr.curate(vilamr.Endpoint(**settings), None, examples or rows(), out, **options)
        assert summary.kept + summary.dropped + summary.failed + summary.pending == summary.rows
        return summary

    return run
