"""Against a real `transformers serve` on loopback."""

import dataclasses
import os
import re
import subprocess
import sys

import numpy as np
import psutil
import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny
from tests.generation.reference import mixed_examples

LIMITS = {"max_new_tokens": 8, "max_description_tokens": 8}


@pytest.fixture(scope="module")
def endpoint(parts):
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", parts.smolvlm]
    options = ["--host", "127.0.0.1", "--port", "0", "--device", "cpu", "--dtype", "float32", "--log-level", "error"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *options], env=offline, **pipes) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            log = ""
            while not (address := re.search(r"running on (http://127\.0\.0\.1:\d+)", log)):
                line = server.stderr.readline()
                assert line, f"The server stopped:\n{log}"
                log += line
            yield vilamr.Endpoint(f"{address[1]}/v1", parts.smolvlm, api_key_variable=None, max_retries=0, timeout=60)
        finally:
            # The model runs in a child of the server.
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()


@pytest.fixture(scope="module")
def local(parts):
    return AutoModelForImageTextToText.from_pretrained(parts.smolvlm), AutoProcessor.from_pretrained(parts.smolvlm)


@pytest.mark.parametrize("strategy", ["direct", "cot", "cod", "cod+cot"])
def test_served_equals_local(endpoint, local, strategy):
    served = vilamr.generate(endpoint, None, mixed_examples(), strategy, **LIMITS)
    replies = vilamr.generate(*local, mixed_examples(), strategy, **LIMITS)
    # A server does not say how many of a prompt's tokens are its images'.
    assert served == [dataclasses.replace(reply, image_tokens=None) for reply in replies]
    assert len({reply.text for reply in served}) > 5


def test_served_descriptions_equal_local_ones(endpoint, local):
    examples = [{"images": [tiny.image(seed)]} for seed in range(3)]
    served = vilamr.describe(endpoint, None, examples, max_description_tokens=8)
    assert served == vilamr.describe(*local, examples, max_description_tokens=8)


def test_audio_that_the_server_drops_is_an_error(endpoint):
    example = {"audios": [{"array": np.zeros(800), "sampling_rate": 8000}], "question": "What is said?"}
    with pytest.raises(vilamr.EndpointFatalError, match="ignores the audio"):
        vilamr.generate(endpoint, None, [example], **LIMITS)


def test_auto_is_an_error_since_the_server_gives_no_log_probabilities(endpoint):
    with pytest.raises(vilamr.EndpointFatalError, match="needs log-probabilities"):
        vilamr.generate(endpoint, None, [{"question": "Why?"}], "auto", **LIMITS)


def test_a_prompt_that_is_too_long_names_its_row(endpoint):
    with pytest.raises(vilamr.EndpointRowError, match=r"Row 2: .*1024"):
        vilamr.generate(endpoint, None, [{"question": "Why?"}, {"question": "Why? " * 1000}], **LIMITS)
