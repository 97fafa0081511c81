import base64
import functools
import io
import itertools
import logging
import math
import socket
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest
import soundfile
from PIL import ExifTags, Image

import transformers_vilamr as vilamr
from tests import tiny
from tests.generation import mock_endpoint as mock
from tests.generation.mock_endpoint import completion, echo, failure, last_text
from transformers_vilamr import EndpointFatalError, EndpointRowError, media
from transformers_vilamr.generation.endpoint.backend import EndpointBackend
from transformers_vilamr.generation.requests import Request, RequestQueue

KEY = "sk-not-a-real-key-0123456789"
CLIP = {"array": np.sin(np.arange(800) / 5) / 2, "sampling_rate": 8000}
# Only a broken run waits this long.
PATIENCE = 30


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("VILAMR_API_KEY", KEY)
    with mock.MockEndpoint() as server:
        yield server


@pytest.fixture
def endpoint(server):
    return functools.partial(vilamr.Endpoint, server.url, "mock", max_retries=2, verify_media=False)


def questions(count):
    return [{"id": f"q{index}", "question": f"Q{index}"} for index in range(count)]


def ask(endpoint, strategy="direct", example=None, **options):
    [reply] = vilamr.generate(endpoint, None, [{"question": "Why?", **(example or {})}], strategy, **options)
    return reply


def failing_at(question, response):
    return lambda request: response if last_text(request) == question else echo(request)


def test_cod_describes_an_image_once_for_all_its_questions(server, endpoint):
    examples = [{"images": [tiny.image()], "question": text, "system": "Be brief.", "instruction": ""} for text in "AB"]
    replies = vilamr.generate(endpoint(), None, examples, "cod", max_new_tokens=20, max_description_tokens=30)

    description = f"Re: {vilamr.Prompts().describe_image}"
    assert [(reply.description, reply.text) for reply in replies] == [(description, "Re: A"), (description, "Re: B")]
    assert [request["max_completion_tokens"] for request in server.requests] == [30, 20, 20]
    system, opening, described, _ = server.requests[-1]["messages"]
    assert system == {"role": "system", "content": "Be brief."}
    assert opening == server.requests[0]["messages"][1]
    assert described == {"role": "assistant", "content": description}


def test_reading_shared_media_costs_no_call(server, endpoint):
    vilamr.generate(endpoint(), None, [{"images": [tiny.image()], "question": text} for text in "AB"], "direct")
    assert sorted(map(last_text, server.requests)) == ["A", "B"]


def test_a_local_model_answers_from_remote_descriptions(endpoint, assembled):
    records = vilamr.describe(endpoint(), None, [{"images": [tiny.image()], "question": "Why?"}])
    [reply] = vilamr.generate(*assembled, records, "cod", max_new_tokens=2)
    assert reply.description == f"Re: {vilamr.Prompts().describe_image}"


def test_images_go_upright_on_white_and_without_metadata(server, endpoint, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "private"
    tiny.image().save(tmp_path / "photo.jpg", exif=exif, comment="private")
    ask(endpoint(), example={"images": [tmp_path / "photo.jpg", Image.new("RGBA", (4, 4))]})

    photo, transparent = mock.images(server.requests[0])
    assert photo.size == (30, 40) and not photo.info and not photo.getexif()
    assert photo.tobytes() == media.load_image(tmp_path / "photo.jpg").tobytes()
    assert transparent.getcolors() == [(16, (255, 255, 255))]


@pytest.mark.parametrize(
    ("mode", "options", "sent_as"),
    [
        ("RGB", {}, "JPEG"),
        ("RGB", {"progressive": True, "restart_marker_blocks": 1}, "JPEG"),
        ("RGB", {"keep_rgb": True}, "JPEG"),
        ("RGB", {"xmp": b'private tiff:Orientation="6"'}, "PNG"),
        ("CMYK", {}, "PNG"),
        ("L", {}, "JPEG"),
    ],
)
def test_a_jpeg_keeps_its_pixels_and_loses_everything_else(server, endpoint, mode, options, sent_as):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "private"
    metadata = {"exif": exif, "comment": "private", "icc_profile": b"private", "xmp": b"private"}
    tiny.image().convert(mode).save(file := io.BytesIO(), "JPEG", **metadata | options)
    original = file.getvalue() + b"private"
    ask(endpoint(), example={"images": [original]})
    [sent] = mock.images(server.requests[0])
    assert sent.format == sent_as and b"private" not in sent.fp.getvalue()
    assert sent.convert("RGB").tobytes() == media.load_image(original).tobytes()


def test_a_comment_between_the_scans_of_a_jpeg_is_not_sent(server, endpoint):
    tiny.image().save(file := io.BytesIO(), "JPEG", progressive=True)
    head, scan_start, last_scan = file.getvalue().rpartition(b"\xff\xda")
    ask(endpoint(), example={"images": [head + b"\xff\xfe\x00\x09private" + scan_start + last_scan]})
    assert b"private" not in mock.images(server.requests[0])[0].fp.getvalue()


def test_a_large_photo_goes_as_jpeg_at_full_size(server, endpoint):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1000, 1200, 3), dtype=np.uint8))
    photo.info["comment"] = b"private"
    ask(endpoint(), example={"images": [photo]})
    [sent] = mock.images(server.requests[0])
    assert (sent.format, sent.size, sent.info.get("comment")) == ("JPEG", (1200, 1000), None)
    assert photo.info == {"comment": b"private"}


@pytest.mark.parametrize(
    ("saved_as", "orientation", "sent_as"),
    [("PNG", 1, "PNG"), ("PNG", 6, "JPEG"), ("WEBP", 1, "JPEG"), *(("JPEG", turn, "JPEG") for turn in range(1, 9))],
)
def test_a_photo_goes_upright_and_is_never_encoded_as_png(server, endpoint, saved_as, orientation, sent_as):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = orientation, "private"
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=np.uint8)).resize((400, 300))
    photo.save(file := io.BytesIO(), saved_as, exif=exif)
    ask(endpoint(), example={"images": [file.getvalue()]})
    [sent] = mock.images(server.requests[0])
    assert sent.format == sent_as and b"private" not in sent.fp.getvalue() and not sent.getexif()
    error = np.abs(np.asarray(sent, float) - np.asarray(media.load_image(file.getvalue())))
    assert error.mean() < 2 if orientation > 1 or saved_as == "WEBP" else not error.any()


def test_transparent_and_sixteen_bit_pngs_go_as_a_viewer_shows_them(server, endpoint):
    ramp = Image.fromarray(np.arange(0, 65536, 257, dtype=np.uint16)[None])
    black = Image.new("RGB", (4, 4))
    files = []
    for image, options in [(ramp, {}), (black, {"transparency": (0, 0, 0)}), (Image.new("LA", (4, 4)), {})]:
        image.save(file := io.BytesIO(), "PNG", **options)
        files.append(file.getvalue())
    ask(endpoint(), example={"images": files})
    levels, *transparent = mock.images(server.requests[0])
    assert len(levels.getcolors()) == 256
    assert [image.getcolors() for image in transparent] == [[(16, (255, 255, 255))]] * 2


def test_audio_goes_as_wav(server, endpoint):
    reply = ask(endpoint(), "cod", {"audios": [CLIP]})
    [sent] = mock.parts(server.requests[0], "input_audio")
    samples, rate = soundfile.read(io.BytesIO(base64.b64decode(sent["data"])))
    assert (sent["format"], rate, reply.description) == ("wav", 8000, f"Re: {vilamr.Prompts().describe_audio}")
    np.testing.assert_allclose(samples, CLIP["array"], atol=1e-4)


@pytest.mark.parametrize("field", ["images", "audios"])
@pytest.mark.parametrize("function", [vilamr.generate, vilamr.describe])
def test_a_file_that_is_no_medium_stops_the_run_before_any_call(server, endpoint, tmp_path, field, function):
    (tmp_path / "notes.txt").write_text("private")
    examples = [{"images": [tiny.image()], "question": "Q"}, {field: [tmp_path / "notes.txt"], "question": "Q"}]
    with pytest.raises(ValueError, match=r"Row 2: .*notes\.txt"):
        function(endpoint(), None, examples)
    assert not server.requests


def test_a_server_that_reads_media_costs_one_probe_of_each_kind(server, endpoint):
    examples = [{"images": [tiny.image(seed)], "audios": [CLIP], "question": "Q"} for seed in range(5)]
    vilamr.generate(endpoint(verify_media=True), None, examples, "direct")
    assert len(server.requests) == 5 + 2


@pytest.mark.parametrize(
    "refusal", [failure(400, "An image is needed."), failure(500), completion(None, refusal="No.")]
)
def test_a_refused_probe_costs_no_reply(server, endpoint, refusal):
    server.respond = lambda request: echo(request) if mock.images(request) else refusal
    examples = [{"images": [tiny.image(seed)], "question": "Q"} for seed in range(3)]
    assert len(vilamr.generate(endpoint(verify_media=True, max_retries=0), None, examples, "direct")) == 3
    assert len(server.requests) == 3 + 1


@pytest.mark.parametrize(("dropped", "read"), [("image", "input_audio"), ("audio", "image_url")])
def test_a_server_that_drops_media_is_found_out(server, endpoint, tmp_path, dropped, read):
    server.respond = lambda request: completion("A cat.", prompt_tokens=10 + len(mock.parts(request, read)))
    examples = [{"images": [tiny.image(seed)], "audios": [CLIP], "question": "Q"} for seed in range(5)]
    with pytest.raises(EndpointFatalError, match=f"ignores the {dropped}") as raised:
        vilamr.generate(endpoint(verify_media=True, cache_dir=tmp_path), None, examples, "direct")
    assert not raised.value.finished and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("field", "batch_size"), [(3, None), (8, 3)])
def test_calls_overlap_up_to_the_bound_and_replies_keep_their_order(server, endpoint, field, batch_size):
    three_at_once, at_most_three = threading.Barrier(3, timeout=PATIENCE), threading.Semaphore(3)

    def respond(request):
        if not at_most_three.acquire(blocking=False):
            return failure(400, "Too many at once.")
        three_at_once.wait()
        at_most_three.release()
        return echo(request)

    server.respond = respond
    replies = vilamr.generate(endpoint(concurrency=field), None, questions(12), "direct", batch_size=batch_size)
    assert [(reply.id, reply.text) for reply in replies] == [(f"q{index}", f"Re: Q{index}") for index in range(12)]


def test_turns_are_made_on_demand_and_row_errors_can_be_collected(server, endpoint):
    server.respond = failing_at("7", completion(None, "content_filter"))
    made, done, failed, threads, backlogs = [], [], [], set(), []

    def record(outcomes, *outcome):
        threads.add(threading.current_thread())
        backlogs.append(len(made) - len(done) - len(failed))
        outcomes.append(outcome)
        return []

    def turn(index):
        made.append(index)
        then, on_error = functools.partial(record, done), functools.partial(record, failed, index)
        return Request(tiny.chat(str(index)), 8, then, f"Row {index}", seed=0, on_error=on_error)

    backend = EndpointBackend(endpoint(concurrency=4), {})
    backend.run(RequestQueue(map(turn, range(40))))
    assert (len(done), [index for index, _ in failed]) == (39, [7])
    assert threads == {threading.current_thread()} and max(backlogs) == 4

    server.respond = lambda request: failure(402)
    with pytest.raises(EndpointFatalError):
        backend.run(RequestQueue([turn(0)]))
    backend.close()


def generate_past_errors(endpoint, examples, strategy):
    errors = {}
    replies = vilamr.generate(endpoint, None, examples, strategy, on_error=errors.__setitem__)
    return [reply.id for reply in replies], sorted(errors)


def test_a_refused_description_fails_all_its_rows_and_no_other(server, endpoint):
    sizes = [(8, 8), (9, 9), (8, 8)]
    examples = [row | {"images": [tiny.image(size=size)]} for row, size in zip(questions(3), sizes, strict=True)]
    server.respond = lambda request: failure(400) if mock.images(request)[0].width == 8 else echo(request)
    assert generate_past_errors(endpoint(), examples, "cod") == (["q1"], [0, 2])


def test_under_auto_the_siblings_of_a_refused_row_finish(server, endpoint):
    unsure = completion("Red", logprobs=[("Red", -3.0)])
    server.respond = lambda request: failure(400) if last_text(request) == "Q2" else unsure
    examples = [row | {"images": [tiny.image()]} for row in questions(3)]
    assert generate_past_errors(endpoint(concurrency=1), examples, "auto") == (["q0", "q1"], [2])


def test_an_internal_error_is_the_rows_own_only_if_the_server_answers_another_prompt(server, endpoint):
    server.respond = failing_at("Q1", failure(500))
    assert generate_past_errors(endpoint(), questions(3), "direct") == (["q0", "q2"], [1])
    server.respond = lambda request: failure(500)
    with pytest.raises(EndpointFatalError, match="HTTP 500"):
        generate_past_errors(endpoint(), questions(3), "direct")


FAILURES = {
    "wrong key": (failure(401, f"Incorrect key {KEY[:12]}***"), EndpointFatalError, "rejected the key", 1),
    "forbidden": (failure(403, f"{KEY} may not."), EndpointFatalError, r"403.*\[key\] may not", 1),
    "no quota": (failure(429, code="insufficient_quota"), EndpointFatalError, "no quota or credit", 1),
    "no credit": (failure(402), EndpointFatalError, "no quota or credit", 1),
    "lasting rate limit": (failure(429, code="rate_limit_exceeded"), EndpointFatalError, "rate limit", 3),
    "very long wait": (failure(429, headers={"retry-after": "86400"}), EndpointFatalError, "rate limit", 1),
    "server error": (failure(503, "Overloaded."), EndpointFatalError, "503.*Overloaded", 3),
    "unknown model": (failure(404), EndpointFatalError, "this path or this model", 1),
    "unknown field": (failure(400, code="unsupported_parameter"), EndpointFatalError, "token_cap_field", 1),
    "redirect": (mock.Raw(307, "", {"Location": "/elsewhere"}), EndpointFatalError, "redirects", 1),
    "web page": ("<html>\nSign in</html>", EndpointFatalError, "not a chat completion.*Sign in", 1),
    "no choices": ({"choices": []}, EndpointFatalError, "not a chat completion", 1),
    "error under 200": (failure(200, f"Down for {KEY}."), EndpointFatalError, "Down for", 1),
    "no credit under 200": (failure(200, code=402), EndpointFatalError, "no quota or credit", 1),
    "error in a choice": (
        {"choices": [completion("Half")["choices"][0] | {"error": {"code": 502, "message": "Lost."}}]},
        EndpointFatalError,
        "502.*Lost",
        1,
    ),
    "long prompt": (failure(400, "Too long.", code="context_length_exceeded"), EndpointRowError, "Too long", 1),
    "blocked prompt": (failure(400, code="content_filter"), EndpointRowError, "blocked the prompt", 1),
    "blocked reply": (completion("Half", "content_filter"), EndpointRowError, "blocked the reply", 1),
    "refusal": (completion(None, refusal="I cannot."), EndpointRowError, "refused.*I cannot", 1),
    "tool call": (completion("A", "tool_calls"), EndpointRowError, "tool_calls", 1),
    "no finish reason": (completion("A", None), EndpointRowError, "did not end normally", 1),
    "null content": (completion(None), EndpointRowError, "no text", 1),
    "all spent on reasoning": (completion("", "length"), EndpointRowError, "Raise `max_new_tokens`", 1),
}


@pytest.mark.parametrize(("response", "kind", "cause", "calls"), FAILURES.values(), ids=FAILURES)
def test_a_failure_is_an_error_and_a_restart_goes_on(server, endpoint, tmp_path, caplog, response, kind, cause, calls):
    for logger in (None, "openai", "httpx2"):
        caplog.set_level(logging.DEBUG, logger)
    remote = endpoint(concurrency=1, cache_dir=tmp_path)
    server.respond = failing_at("Q2", response)
    with pytest.raises(kind, match=rf"^Row 3 \(id 'q2'\): .*{cause}") as raised:
        vilamr.generate(remote, None, questions(4), "direct")

    assert {index: reply.text for index, reply in raised.value.finished.items()} == {0: "Re: Q0", 1: "Re: Q1"}
    assert list(map(last_text, server.requests)) == ["Q0", "Q1", *["Q2"] * calls]
    shown = [repr(remote), caplog.text, *traceback.format_exception(raised.value)]
    assert KEY[:12] not in "".join([*shown, *(file.read_text() for file in tmp_path.iterdir())])

    server.respond, server.requests = echo, []
    replies = vilamr.generate(remote, None, questions(4), "direct")
    assert [reply.text for reply in replies] == [f"Re: Q{index}" for index in range(4)]
    assert list(map(last_text, server.requests)) == ["Q2", "Q3"]


def test_calls_under_way_are_kept_and_the_fatal_failure_is_the_one_raised(server, endpoint):
    all_sent = threading.Barrier(3, timeout=PATIENCE)
    responses = {"Q0": failure(400, code="content_filter"), "Q1": failure(402), "Q2": completion("Kept.")}

    def respond(request):
        all_sent.wait()
        return responses[last_text(request)]

    server.respond = respond
    with pytest.raises(EndpointFatalError, match="Row 2") as raised:
        vilamr.generate(endpoint(), None, questions(3), "direct")
    assert {index: reply.text for index, reply in raised.value.finished.items()} == {2: "Kept."}


def test_describe_keeps_finished_descriptions(server, endpoint):
    responses = iter([completion("Blocks."), failure(402)])
    server.respond = lambda request: next(responses)
    with pytest.raises(EndpointFatalError, match="Row 2") as raised:
        vilamr.describe(endpoint(concurrency=1), None, [{"images": [tiny.image(seed)]} for seed in range(3)])
    assert {index: record["description"] for index, record in raised.value.finished.items()} == {0: "Blocks."}


def test_passing_failures_are_retried(server, endpoint):
    responses = iter([failure(429), failure(500), completion("At last.")])
    server.respond = lambda request: next(responses)
    assert ask(endpoint()).text == "At last."


def test_a_dead_endpoint(server, endpoint):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}/v1"
        with pytest.raises(EndpointFatalError, match=f"Row 1: {url} cannot be reached"):
            ask(vilamr.Endpoint(url, "mock", max_retries=0))

    server.respond = lambda request: mock.HANG_UP
    with pytest.raises(EndpointFatalError, match="cannot be reached"):
        ask(endpoint(max_retries=0))

    given_up = threading.Event()
    server.respond = lambda request: given_up.wait(PATIENCE) and mock.HANG_UP
    with pytest.raises(EndpointFatalError, match="did not answer in time"):
        ask(endpoint(max_retries=0, timeout=0.05))
    given_up.set()


RUN_WIDE_REFUSALS = {
    "no credit": (failure(400, "Your credit balance is too low.", type="invalid_request_error"), "credit balance"),
    "bad key in a list": (mock.Raw(400, [{"error": {"code": 400, "message": "API key not valid."}}]), "'API key not"),
    "part of the key": (failure(400, f"Wrong key {KEY[:12]}***"), r"Wrong key \[key\]'"),
    "unknown field": (mock.Raw(422, {"detail": "Extra inputs are not permitted"}), "Extra inputs"),
}


@pytest.mark.parametrize(("refusal", "cause"), RUN_WIDE_REFUSALS.values(), ids=RUN_WIDE_REFUSALS)
def test_a_refusal_of_every_prompt_stops_an_evaluation_and_keeps_its_progress(
    server, endpoint, tmp_path, refusal, cause
):
    data = [row | {"answer": "Yes", "instruction": ""} for row in questions(20)]
    server.respond = lambda request: completion("Yes") if len(server.requests) <= 2 else refusal
    with pytest.raises(EndpointFatalError, match=cause):
        vilamr.evaluate(endpoint(concurrency=1), None, data, "direct", output_dir=tmp_path, without_media=True)
    assert len(server.requests) == 2 + 2 and not (tmp_path / "scores.json").exists()

    server.respond, server.requests = lambda request: completion("Yes"), []
    run = vilamr.evaluate(endpoint(), None, data, "direct", output_dir=tmp_path, without_media=True)
    assert (run.scores.accuracy, len(server.requests)) == (100, 18)


@pytest.mark.parametrize(
    ("media", "part"), [({"images": [tiny.image()]}, "image_url"), ({"audios": [CLIP]}, "input_audio")]
)
def test_a_model_that_refuses_a_kind_of_media_stops_the_run(server, endpoint, media, part):
    server.respond = lambda request: failure(400, "Text only.") if mock.parts(request, part) else echo(request)
    with pytest.raises(EndpointFatalError, match="Text only"):
        generate_past_errors(endpoint(), [row | media for row in questions(3)], "direct")


def capped_by(field):
    def respond(request):
        tokens = min(request.get(field, 50), 50)
        return completion("word " * tokens, "stop" if tokens == 50 else "length", tokens)

    return respond


@pytest.mark.parametrize(("sent", "known"), list(itertools.permutations(["max_completion_tokens", "max_tokens"])))
def test_the_limit_holds_on_a_server_that_knows_only_its_other_name(server, endpoint, tmp_path, sent, known):
    server.respond = capped_by(known)
    remote = endpoint(concurrency=1, token_cap_field=sent, cache_dir=tmp_path)
    for _ in range(2):
        replies = vilamr.generate(remote, None, questions(3), "direct", max_new_tokens=4)
        assert {(reply.text, reply.finish_reason) for reply in replies} == {("word word word word", "length")}
        # One call more than there are rows greets the server, to see whether its template opens a thought.
        assert [known in request for request in server.requests] == [False, True, True, True, True]


def test_a_server_that_ignores_both_names_of_the_limit_stops_the_run(server, endpoint):
    server.respond = capped_by("num_predict")
    with pytest.raises(EndpointFatalError, match=r"50 tokens under a limit of 4.*`extra_body`"):
        ask(endpoint(), max_new_tokens=4)
    assert ask(endpoint(extra_body={"num_predict": 4}), max_new_tokens=4).new_tokens == 4


def test_hidden_reasoning_may_come_on_top_of_the_limit(server, endpoint):
    usage = {"completion_tokens": 52, "completion_tokens_details": {"reasoning_tokens": 50}}
    server.respond = lambda request: completion("Red") | {"usage": usage}
    assert (ask(endpoint(), max_new_tokens=8).finish_reason, len(server.requests)) == ("stop", 1)


def test_a_reply_may_be_a_list_of_parts(server, endpoint):
    parts = [{"type": "thinking", "thinking": "Blue?"}, {"type": "text", "text": "Re"}, {"type": "text", "text": "d"}]
    server.respond = lambda request: completion(parts)
    assert ask(endpoint()).text == "Red"


@pytest.mark.parametrize(
    ("claim", "tokens", "expected"),
    [
        *[("stop", 7, "stop"), ("stop", 8, "length"), ("length", 7, "length"), ("stop", None, "stop")],
        *[(claim, 3, "stop") for claim in ("eos", "eos_token", "STOP", "end_turn", "stop_sequence")],
        *[(claim, 3, "length") for claim in ("MAX_TOKENS", "model_length")],
    ],
)
def test_finish_reason(server, endpoint, claim, tokens, expected):
    server.respond = lambda request: completion(" Text ", claim, tokens)
    pieces = []
    reply = ask(endpoint(), max_new_tokens=8, on_text=lambda *piece: pieces.append(piece))
    assert (reply.finish_reason, reply.new_tokens, pieces) == (expected, tokens or 0, [("reply", "Text")])


def test_a_server_that_counts_no_tokens_can_still_take_images(server, endpoint):
    server.respond = lambda request: completion("A cat.", tokens=None)
    assert ask(endpoint(verify_media=True), example={"images": [tiny.image()]}).text == "A cat."
    assert len(server.requests) == 1


@pytest.mark.parametrize(("probability", "path"), [(0.9, "direct"), (0.5, "cod+cot")])
def test_auto_follows_the_log_probabilities(server, endpoint, probability, path):
    logprobs = [("Red", math.log(probability)), ("<|im_end|>", -3.0)]
    server.respond = lambda request: completion("Red", logprobs=request.get("logprobs") and logprobs)
    reply = ask(endpoint(), "auto", {"images": [tiny.image()]})
    assert (reply.strategy, reply.confidence) == (path, pytest.approx(probability))


def test_auto_without_log_probabilities_is_an_error(endpoint):
    with pytest.raises(EndpointFatalError, match="`auto` needs log-probabilities"):
        ask(endpoint(), "auto")


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({}, {}, {"temperature": 0}),
        ({}, {"temperature": 0, "top_p": 0.9}, {"temperature": 0}),
        ({}, {"do_sample": False, "temperature": 0.5}, {"temperature": 0}),
        ({}, {"do_sample": True}, {"temperature": 1, "seed": True}),
        ({}, {"temperature": 0.5, "top_p": 0.9, "top_k": None}, {"temperature": 0.5, "top_p": 0.9, "seed": True}),
        ({"extra_body": {"temperature": None, "top_k": 5}}, {}, {"top_k": 5}),
    ],
)
@pytest.mark.parametrize("cap", ["max_tokens", "max_completion_tokens"])
def test_options_become_fields(server, endpoint, settings, options, expected, cap):
    for seed in (1, 1, 2):
        ask(endpoint(token_cap_field=cap, **settings), max_new_tokens=9, seed=seed, **options)
    first, again, other = server.requests
    assert first == again and (first != other) == ("seed" in expected)
    if "seed" in expected:
        expected = expected | {"seed": first["seed"]}
    assert first == {"model": "mock", "messages": [{"role": "user", "content": "Why?"}], cap: 9, **expected}


@pytest.mark.parametrize("option", ["top_k", "num_beams", "repetition_penalty", "temprature"])
def test_an_option_that_cannot_be_sent_is_refused(server, endpoint, option):
    with pytest.raises(ValueError, match=f"`{option}` cannot be sent"):
        ask(endpoint(), **{option: 2})
    assert not server.requests


def test_the_cache_follows_content_and_settings_and_survives_damage(server, endpoint, tmp_path):
    def calls(**settings):
        server.requests.clear()
        ask(endpoint(cache_dir=tmp_path / "cache", **settings), "cod", {"images": [tmp_path / "a.png"]})
        return len(server.requests)

    tiny.image(1).save(tmp_path / "a.png")
    assert [calls(verify_media=True), calls(verify_media=True), calls(extra_body={"top_k": 5})] == [3, 0, 2]
    tiny.image(2).save(tmp_path / "a.png")
    assert calls() == 2
    for file in (tmp_path / "cache").iterdir():
        file.write_bytes(file.read_bytes()[:20])
    assert [calls(), calls()] == [2, 0]


def test_the_key_comes_from_the_named_variable_alone(server, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "admin")  # The `openai` client reads it by itself.
    monkeypatch.delenv("OTHER_KEY", raising=False)
    with pytest.raises(ValueError, match="OTHER_KEY is not set"):
        ask(endpoint(api_key_variable="OTHER_KEY"))
    monkeypatch.setenv("OTHER_KEY", f"{KEY}\n{KEY}")
    with pytest.raises(ValueError, match="the key alone"):
        ask(endpoint(api_key_variable="OTHER_KEY"))

    monkeypatch.setenv("OTHER_KEY", "other\n")
    for variable in ("VILAMR_API_KEY", "OTHER_KEY", None):
        ask(endpoint(api_key_variable=variable))
    monkeypatch.delenv("VILAMR_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-server")
    ask(endpoint())
    assert [headers["Authorization"].split()[1] for headers in server.headers] == [KEY, "other", "none", "none"]


@pytest.mark.parametrize("url", ["http://127.0.0.1:PORT/v1", "http://127.0.0.1:8000/v1\n", "http://[::1/v1"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ValueError, match="malformed"):
        vilamr.Endpoint(url, "mock")


def test_the_settings_of_an_openai_account_go_only_with_its_key(server, endpoint, monkeypatch):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\nGateway-Key: private")
    ask(endpoint())
    ask(endpoint(api_key_variable="OPENAI_API_KEY"))
    other, own = server.headers
    assert "private" not in str(other) and other["Authorization"] == f"Bearer {KEY}"
    assert own["OpenAI-Organization"] == "private"


def test_bad_settings_are_refused_without_quoting_a_key(server):
    for settings, cause in [
        ({"url": None}, "must start with http"),
        ({"url": server.url.removeprefix("http://")}, "must start with http"),
        ({"url": f"{server.url}?key={KEY}"}, "login or a query"),
        ({"url": server.url.replace("//", f"//me:{KEY}@")}, "login or a query"),
        ({"url": f"{server.url}/chat/completions"}, "base of the API"),
        ({"api_key_variable": KEY}, "not the key"),
        ({"model": ""}, "name of a `model`"),
        ({"concurrency": 0}, "must be positive"),
        ({"token_cap_field": "max_new_tokens"}, "must be one of"),
        ({"extra_body": {"stream": True}}, "cannot set `stream`"),
    ]:
        with pytest.raises(ValueError, match=cause) as raised:
            vilamr.Endpoint(**{"url": server.url, "model": "mock"} | settings)
        assert KEY not in str(raised.value)


def test_a_local_model_does_not_import_openai(checkpoint):
    script = """
import sys, transformers as hf, transformers_vilamr as vilamr
model, processor = (loader.from_pretrained(sys.argv[1]) for loader in (hf.AutoModel, hf.AutoProcessor))
vilamr.generate(model, processor, [{"question": "Why?"}], max_new_tokens=1)
assert vilamr.Endpoint and "openai" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, checkpoint], check=True)
