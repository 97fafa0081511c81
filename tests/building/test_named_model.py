import copy
import json

import pytest
import torch
from peft import get_peft_model
from transformers import AutoImageProcessor, BitsAndBytesConfig, CLIPVisionConfig, CLIPVisionModel

import transformers_vilamr as vilamr
from tests import tiny
from tests.generation.mock_endpoint import MockEndpoint
from tests.test_cli import run
from tests.training.runs import active_lora
from transformers_vilamr.building import named_model
from transformers_vilamr.checkpoints.loading import load_model, load_processor
from transformers_vilamr.errors import InputError

LIMITS = ["--strategy", "direct", "--max-new-tokens", 6]


@pytest.fixture(scope="module")
def adapter(parts, tmp_path_factory):
    """On a base whose widths are multiples of 32, as bitsandbytes needs on a CPU."""
    root = tmp_path_factory.mktemp("wide")
    torch.manual_seed(0)
    vit = CLIPVisionModel(CLIPVisionConfig(**tiny.VIT_SHAPE | {"hidden_size": 64, "intermediate_size": 64}))
    vision_tower = tiny.save(root / "vit", vit, AutoImageProcessor.from_pretrained(parts.vision_tower))
    language_model = tiny.language_model(root / "lm", hidden_size=64, intermediate_size=128)
    built = vilamr.assemble(language_model, vision_tower, tiny.conv_tower(root / "conv", dims=[64] * 4))
    base, lora = load_model(tiny.save(root / "base", *built)), active_lora()
    lora.target_modules = r".*language_model.*\.up_proj"
    return tiny.save(root / "adapter", get_peft_model(base, lora))


@pytest.fixture
def questions(photo):
    photo.with_name("test.jsonl").write_text(json.dumps({"image": photo.name, "question": "Why?", "answer": "So."}))
    return photo.with_name("test.jsonl")


@pytest.mark.equivalence
def test_four_bits_answer_as_an_adapter_on_a_quantised_base_does(adapter, photo):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    loaded, _ = named_model.load_on_device(adapter, "bfloat16", load_in_4bit=True)
    layers = [layer for layer in loaded.modules() if isinstance(layer, bitsandbytes.nn.Linear4bit)]
    assert {(layer.weight.quant_type, layer.compute_dtype) for layer in layers} == {("nf4", torch.bfloat16)}

    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = load_model(adapter, dtype=torch.float32, quantization_config=quantization)
    example = {"image": photo, "question": "Why?"}
    [expected] = vilamr.generate(model, load_processor(adapter), [example], "direct", max_new_tokens=6)
    arguments = ["ask", photo, "Why?", "--model", adapter, *LIMITS, "--dtype", "float32", "--load-in-4bit", "--json"]
    assert json.loads(run(*arguments))["text"] == expected.text


def test_a_run_in_four_bits_resumes_only_in_four_bits(adapter, questions, tmp_path):
    pytest.importorskip("bitsandbytes")
    arguments = ["eval", questions, "--model", adapter, "--output", tmp_path / "run", *LIMITS]
    assert run(*arguments, "--load-in-4bit") == run(*arguments, "--load-in-4bit")
    with pytest.raises(InputError, match="weights"):
        run(*arguments)


def test_a_device_map_changes_no_reply(adapter, photo):
    arguments = ["ask", photo, "Why?", "--model", adapter, *LIMITS, "--dtype", "float32"]
    assert run(*arguments) == run(*arguments, "--device-map", "auto") == run(*arguments, "--device-map", "cpu")


@pytest.mark.parametrize(
    ("flags", "processes", "message"),
    [
        (["--model", "m", "--device-map", "gpu"], 1, "is 'gpu', but this machine takes cpu, .*auto"),
        (["--model", "m", "--device-map", "cuda:99"], 1, "is 'cuda:99', but"),
        (["--model", "m", "--device-map", "auto"], 2, "each process has a GPU of its own"),
        (["--load-in-4bit"], 1, "--load-in-4bit needs a saved model"),
    ],
)
def test_a_place_that_cannot_be_had_is_refused_before_loading(photo, monkeypatch, flags, processes, message):
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    monkeypatch.setattr(named_model, "load_pretrained", None)
    with pytest.raises(InputError, match=message):
        run("ask", photo, "Why?", *flags)


@pytest.mark.parametrize("command", ["eval", "curate"])
def test_an_endpoint_takes_no_loading_option(questions, tmp_path, command):
    with MockEndpoint() as server, pytest.raises(InputError, match="--load-in-4bit is for a local model"):
        run(
            command, questions, "--output", tmp_path / "out", "--endpoint", server.url, "--model", "m", "--load-in-4bit"
        )


def test_a_model_that_is_too_large_gets_the_flags_that_help(monkeypatch):
    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(named_model, "load_pretrained", run_out)
    with pytest.raises(InputError, match=r"does not fit.*--load-in-4bit or --device-map auto"):
        named_model.load_on_device("m")


@pytest.mark.parametrize("is_saved", [True, False])
def test_int8_covers_the_towers_and_stays_near_the_model(grafted, tmp_path, monkeypatch, is_saved):
    name, logits = tiny.save(tmp_path, *grafted), []
    monkeypatch.setattr(named_model, "graft", lambda **_: copy.deepcopy(grafted))
    model, processor = named_model.load_on_device(name if is_saved else None, "float32", quantize="int8")
    quantised = {name.split(".")[1] for name, weight in model.named_parameters() if weight.dtype == torch.int8}
    assert quantised == {"vision_tower", "conv_tower", "language_model"}
    options = {
        "max_new_tokens": 1,
        "logits_processor": [lambda _, scores: logits.append(scores.nan_to_num(neginf=0)) or scores],
    }
    for pair in (grafted, (model, processor)):
        vilamr.generate(*pair, [{"image": tiny.image(), "question": "Why?"}], "direct", **options)
    assert 0 < (logits[0] - logits[1]).norm() < 0.2 * logits[0].norm()
