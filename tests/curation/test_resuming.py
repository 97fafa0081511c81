import collections
import json
import socket
import subprocess
import sys
import threading

import pytest

import transformers_vilamr as vilamr
from tests import tiny
from tests.curation.scripted import KEY, kept, listed, name_of, rows, scores, script
from tests.generation import mock_endpoint as mock
from tests.generation.mock_endpoint import completion, failure
from tests.generation.test_endpoint import FAILURES, PATIENCE
from transformers_vilamr.curation import calling

PLAYED = {name: (response, kind) for name, (response, kind, *_) in FAILURES.items()} | {
    "web page": (mock.Raw(200, "<html>Sign in</html>"), vilamr.EndpointFatalError),
    "lost connection": (mock.HANG_UP, vilamr.EndpointFatalError),
    "internal error on one row": (failure(500), vilamr.EndpointRowError),
    "cut off": (completion("OCR", "length"), vilamr.EndpointRowError),
    "stop at the cap": (completion("OCR", tokens=1024), vilamr.EndpointRowError),
}


@pytest.mark.parametrize(("response", "kind"), PLAYED.values(), ids=PLAYED)
def test_a_failure_is_no_verdict_and_a_rerun_sends_only_what_is_missing(run, server, out, response, kind):
    options = {"examples": rows(3), "steps": ["rewrite", "group"], "batch_size": 1, "endpoint": {"max_retries": 0}}
    server.respond = script({"group Q1?": response})
    if kind is vilamr.EndpointFatalError:
        with pytest.raises(kind, match="Row 2"):
            run(**options)
        assert "rewrite Q2?" not in server.calls() and not (out / "train.parquet").exists()
        missing = ["group Q1?", "group Q2?", "rewrite Q2?"]
    else:
        summary = run(**options)
        assert (summary.kept, summary.dropped, list(listed(out, "failed"))) == (2, 0, ["q1"])
        missing = ["group Q1?"]
    assert not any(KEY[:12].encode() in path.read_bytes() for path in out.iterdir())

    server.respond = script()
    assert run(**options).kept == 3 and server.calls() == missing and not listed(out, "failed")


@pytest.mark.parametrize(
    "headers", [{"retry-after-ms": "1", "retry-after": "999"}, {"retry-after": "0.001"}], ids=["ms", "seconds"]
)
def test_a_passing_rate_limit_is_waited_out(run, server, headers):
    responses = iter([failure(429, headers=headers), completion("OCR", tokens=None)])
    server.respond = lambda request: next(responses)
    assert run(rows(1), steps="group", endpoint={"token_cap_field": "max_tokens"}).kept == 1
    assert server.requests[0]["max_tokens"] == 1024


def test_a_server_that_drops_images_describes_nothing(run, server, out):
    server.respond = lambda request: completion("A cat.")
    with pytest.raises(vilamr.EndpointFatalError, match="ignores the image"):
        run(endpoint={"verify_media": True})
    assert not (out / "calls.jsonl").exists()


def test_a_dead_endpoint_leaves_the_earlier_output_and_may_come_back_elsewhere(run, out):
    run(limit=2, steps="group")
    before = (out / "train.parquet").read_bytes()
    with socket.socket() as not_listening, pytest.raises(vilamr.EndpointFatalError, match="cannot be reached"):
        not_listening.bind(("127.0.0.1", 0))
        run(endpoint={"url": f"http://127.0.0.1:{not_listening.getsockname()[1]}/v1", "max_retries": 0}, steps="group")
    assert (out / "train.parquet").read_bytes() == before
    with mock.MockEndpoint() as elsewhere:
        elsewhere.respond = script()
        assert run(endpoint={"url": elsewhere.url}, steps="group").calls == {"group": 4}


def test_after_a_kill_only_the_calls_in_flight_are_resent(server, out, tmp_path):
    examples = rows(12)
    for row in examples:
        row["images"][0].save(tmp_path / f"{row['id']}.png")
        row["images"] = [f"{row['id']}.png"]
    (data := tmp_path / "rows.json").write_text(json.dumps(examples))
    respond, answered, held = script({"rewrite Q0?": "No idea."}), [], []
    lock, all_held, killed = threading.Lock(), threading.Event(), threading.Event()

    def answer_twenty(request):
        with lock:
            if len(answered) < 20:
                answered.append(request)
                return respond(request)
            held.append(request)
            if len(held) == 4:
                all_held.set()
        return killed.wait(PATIENCE) and mock.HANG_UP

    server.respond = answer_twenty
    arguments = ["curate", data, "--endpoint", server.url, "--model", "mock", "--output", out, "--concurrency", "4"]
    with subprocess.Popen([sys.executable, "-m", "transformers_vilamr.cli", *arguments]) as process:
        try:
            assert all_held.wait(6 * PATIENCE)
            with pytest.raises(OSError, match="Another run is writing"):
                vilamr.curate(vilamr.Endpoint(server.url, "mock"), None, data, out)
        finally:
            process.kill()
    killed.set()
    with (out / "calls.jsonl").open("a") as journal:
        journal.write('{"key": "half of a li')

    server.respond, server.requests = respond, []
    summary = vilamr.curate(vilamr.Endpoint(server.url, "mock", verify_media=False), None, data, out)
    assert "rewrite Q0?" in map(name_of, answered)
    assert not [request for request in answered if request in server.requests]
    assert all(request in server.requests for request in held)
    # One answered call was the check that the server reads images.
    assert (summary.kept, summary.failed, len(answered) - 1 + len(server.requests)) == (11, 1, 3 + 12 + 11 + 11)


def test_a_rerun_pays_only_for_what_is_new(run, server):
    server.respond = script({"verify Q1?": scores(0.5)})
    assert run(limit=2, steps="rewrite").calls == {"rewrite": 2}
    assert run(limit=2).calls == {"describe": 2, "verify": 2, "group": 1}
    assert run(limit=2, threshold=0.5).kept == 2 and server.calls() == ["group Q1?"]
    assert run(limit=2, threshold=0.95).dropped == 2 and not server.calls()
    assert run(limit=4).calls == {"describe": 1, "rewrite": 2, "verify": 2, "group": 2}
    renamed = [row | {"id": f"new {row['id']}"} for row in reversed(rows(4))]
    assert run(renamed, max_new_tokens=99, temperature=1.0).kept == 3 and not server.calls()


def test_the_rows_of_an_earlier_run_do_not_come_back_from_the_cache_of_datasets(run, out):
    for examples in (rows(2), rows(4), rows(5)[1:]):
        run(examples, steps="group")
        assert list(kept(out)) == list(vilamr.load_examples(out)["id"]) == [row["id"] for row in examples]


def test_a_changed_model_prompt_row_or_image_is_asked_anew(run, tmp_path):
    tiny.image(0).save(path := tmp_path / "a.png")
    example = rows(1)[0] | {"images": [path]}
    everything = run([example]).calls
    assert run([example], endpoint={"model": "other"}).calls == everything
    assert run([example], endpoint={"extra_body": {"reasoning_effort": "high"}}).calls == everything
    assert run([example], prompts=vilamr.CurationPrompts(verify="Be harsh.")).calls == {"verify": 1}
    assert run([example | {"question": "New?"}]).calls == {"rewrite": 1, "verify": 1, "group": 1}
    assert run([example], steps="verify", verify_with_image=True).calls == {"verify": 1}
    tiny.image(1).save(path)
    assert run([example]).calls == {"describe": 1, "verify": 1}
    assert run([example], steps="verify", verify_with_image=True).calls == {"verify": 1}


def test_a_retry_says_what_was_wrong_and_skips_the_response_cache(run, server, tmp_path):
    options = {"examples": rows(1), "steps": "group", "endpoint": {"cache_dir": tmp_path / "cache"}}
    server.respond = script({"group Q0?": "Hard to say."})
    assert [run(**options).failed, run(**options).failed] == [1, 1]
    server.respond = script()
    assert run(**options).kept == 1
    assert "of no use, because it must be the name of one task type" in mock.last_text(server.requests[0])


def test_rows_share_one_description_and_its_failure(run, server):
    server.respond = script({"describe": failure(400, code="content_filter")})
    assert run(rows(20, images=1), steps="describe").failed == 20 and server.calls() == ["describe"]
    server.respond = script()
    assert run(rows(20, images=1), steps="describe").kept == 20 and server.calls() == ["describe"]


def test_a_step_that_always_fails_stops_early_but_every_rerun_gets_further(run, server, monkeypatch):
    monkeypatch.setattr(calling, "_HOPELESS_FAILURES", 4)
    server.respond = lambda request: completion("Hard to say.")
    with pytest.raises(ValueError, match=r"4 calls in a row failed.*Row 4"):
        run(steps="group", batch_size=1)
    assert len(server.requests) == 4
    assert run(steps="group", batch_size=1).failed == 6


def test_a_dry_run_counts_the_calls_and_touches_nothing(run, server, out):
    plan = run(dry_run=True)
    assert not server.requests and not out.exists()
    assert plan.pending == 6 and "> Raw 0." in plan.first_prompts["rewrite"]
    assert plan.calls == run(limit=2).calls + (plan := run(dry_run=True)).calls
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert run(dry_run=True).kept == 2 and before == {path: path.read_bytes() for path in out.iterdir()}
    assert run().calls == plan.calls


def test_a_limit_takes_from_all_sources_alike(run, out):
    examples = [row | {"source": source} for row, source in zip(rows(7), "aaaaabc", strict=True)]
    assert run(examples, steps="group", limit=4).beyond_limit == 3
    assert collections.Counter(row["source"] for row in kept(out).values()) == {"a": 2, "b": 1, "c": 1}


def test_only_its_own_folder_is_written_to(run, out, monkeypatch):
    out.mkdir()
    (out / "README.md").write_text("Mine.")
    with pytest.raises(FileExistsError, match="something other than this run"):
        run()
    (out / "README.md").unlink()
    run(steps="group")
    monkeypatch.setenv("HOME", str(out.parent))
    for inputs in [{"examples": out / "train.parquet"}, {"examples": "~/out"}, {"leak_check": [out]}]:
        with pytest.raises(ValueError, match="its own input"):
            run(**inputs)
    for text, message in [
        (json.dumps({"format_version": 99, "runs": 1}), "a newer"),
        ("{", "damaged"),
    ]:
        (out / "curation.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            run()
