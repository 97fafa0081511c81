"""Setting the resolution, in Python and on the command line."""

import json

import pytest
import torch
from transformers import AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.generation.mock_endpoint import MockEndpoint
from tests.test_cli import run
from tests.training.runs import make_trainer
from transformers_vilamr.chat.image_options import with_image_options
from transformers_vilamr.errors import InputError
from transformers_vilamr.training import inspection

WIDE = tiny.image(1, (300, 120))
ROW = {"images": [WIDE], "question": "Why?", "answer": "So."}
LIMITS = {"max_new_tokens": 2, "max_description_tokens": 2}
AREA = {"size": {"longest_edge": 90 * 90}}
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 64}
# The options that docs/models.md gives. The other families take AREA.
DOCUMENTED = {
    "smolvlm": {"size": {"longest_edge": 64}},
    "mistral3": {"size": {"longest_edge": 56}},
    "gemma3": PAN_AND_SCAN,
    "gemma4": {"max_soft_tokens": 140},
    "gemma4_unified": {"max_soft_tokens": 140},
    "internvl": {"max_patches": 1},
    "lfm2_vl": {"do_image_splitting": False, "max_image_tokens": 8},
}
CASES = [(name, DOCUMENTED.get(name, AREA)) for name in tiny_families.FAMILIES | tiny_families.MORE_DONORS]
CASES += [("internvl", {"crop_to_patches": False}), ("qwen3_vl", {"max_pixels": 90 * 90})]


@pytest.fixture
def data(tmp_path):
    WIDE.save(tmp_path / "wide.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW | {"images": ["wide.png"]}))
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize(("model_type", "options"), CASES)
@torch.no_grad()
def test_each_familys_option_changes_its_tokens_and_a_graft_still_equals_its_donor(parts, model_type, options):
    donor, _ = tiny_families.build(model_type)
    model, processor = vilamr.graft(
        tiny_families.folder(model_type), parts.conv_tower, dtype=torch.float32, device="cpu"
    )
    before, logits = processor.to_json_string(), []
    model.lm_head.register_forward_hook(lambda _, args, output: logits.append(output.flatten(0, -2)[-1].clone()))
    [reply] = vilamr.generate(model, processor, [ROW | {"instruction": ""}], "direct", image_options=options, **LIMITS)
    assert processor.to_json_string() == before

    # Stock Transformers takes the same options in the call, where they must be whole.
    whole = {name: dict(processor.image_processor.size) | options[name] for name in options.keys() & {"size"}}
    inputs, usual = (
        tiny.encode(processor, tiny.chat("Why?", WIDE), images_kwargs=one) for one in (options | whole, {})
    )
    count, usual_count = ((one["input_ids"] == model.config.image_token_id).sum() for one in (inputs, usual))
    assert 0 < reply.image_tokens == count != usual_count
    torch.testing.assert_close(logits[0], donor(**inputs).logits[0, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("qwen3_5", {"max_pixel": 9000}, "`max_pixel` is not a setting of `image_options`. Did you mean `max_pixels`"),
        ("qwen3_5", {"size": {"longest_edge": 512}}, "Both are areas"),
        ("qwen3_5", {"size": {"longest_egde": 9000}}, "longest_egde"),
        ("qwen3_5", {"patch_size": 8}, "`patch_size` is fixed by this model at 16.*`size`"),
        ("gemma4", {"size": {"longest_edge": 512}}, "`size` does nothing for this model.*`max_soft_tokens`"),
        ("gemma4", {"max_soft_tokens": 100}, "must be one of"),
        ("gemma3", {"size": {"height": 128, "width": 128}}, "`size` is fixed.*`do_pan_and_scan`"),
        ("smolvlm", {"do_image_splitting": "never"}, "do_image_splitting"),
        ("internvl", {"max_patches": -1}, "max_patches"),
        ("internvl", "max_patches=1", "must be a mapping"),
    ],
)
def test_a_misspelt_useless_or_impossible_option_is_refused_by_name(model_type, options, message):
    _, processor = tiny_families.build(model_type)
    with pytest.raises(InputError, match=message):
        with_image_options(processor, options)


def test_too_few_tiles_for_a_grid_are_refused_but_a_present_value_may_be_repeated(assembled):
    _, processor = assembled
    with pytest.raises(InputError, match="`max_tiles` does nothing below 4"):
        with_image_options(processor, {"max_tiles": 2})
    same = with_image_options(processor, {"max_tiles": 1, "size": dict(processor.image_processor.size)})
    assert same.to_json_string() == processor.to_json_string()


def test_an_endpoint_refuses_them_before_anything_is_sent_or_written(data, tmp_path):
    with MockEndpoint() as server:
        endpoint, options = vilamr.Endpoint(server.url, "any"), {"image_options": {"max_tiles": 4}}
        for call in (
            lambda: vilamr.generate(endpoint, None, [ROW], **options),
            lambda: vilamr.describe(endpoint, None, [ROW], **options),
            lambda: vilamr.evaluate(endpoint, None, data, output_dir=tmp_path / "out", **options),
            lambda: vilamr.curate(endpoint, None, data, tmp_path / "out", steps="describe", **options),
        ):
            with pytest.raises(InputError, match="`max_tiles` is for a local model"):
                call()
        assert not server.requests and not (tmp_path / "out").exists()
        assert vilamr.generate(endpoint, None, [ROW], "direct")[0].image_tokens is None


def test_a_tuned_model_keeps_options_that_its_processor_would_overrule(tmp_path):
    model, processor = tiny_families.build("gemma3")
    trainer = make_trainer(model, with_image_options(processor, PAN_AND_SCAN), tmp_path, [ROW])
    trained_at = (trainer.data_collator([trainer.train_dataset[0]])["input_ids"] == model.config.image_token_id).sum()
    trainer.save_model()
    [reply] = vilamr.generate(model, AutoProcessor.from_pretrained(tmp_path), [ROW], "direct", **LIMITS)
    assert reply.image_tokens == trained_at > processor.image_seq_length


def test_ask_and_describe_take_them(data):
    folder, (model, processor) = tiny_families.folder("smolvlm"), tiny_families.build("smolvlm")
    ask = ["ask", data.with_name("wide.png"), "Why?", "--model", folder, "--json", "--max-new-tokens", 1]
    ask += ["--max-description-tokens", 6, "--image-option", "size={longest_edge: 64}"]
    reply = json.loads(run(*ask))
    smaller, usual = (
        vilamr.describe(model, processor, [ROW], max_description_tokens=6, image_options=options)[0]["description"]
        for options in (DOCUMENTED["smolvlm"], None)
    )
    assert reply["image_tokens"] == 4 and reply["description"] == smaller != usual
    for text, message in [("size", "takes NAME=VALUE"), ("size=64", "`size` twice"), ("fit={pad", "not valid YAML")]:
        with pytest.raises(InputError, match=message):
            run(*ask, "--image-option", text)


def test_an_evaluation_records_them_and_shows_its_image_tokens(checkpoint, data, tmp_path):
    command = ["eval", data, "--model", checkpoint, "--strategy", "direct", "--max-new-tokens", 2, "--output"]
    whole, tiled, tiles = tmp_path / "whole", tmp_path / "tiled", ["--image-option", "max_tiles=4"]
    assert "Image tokens a row: 18.0" in run(*command, whole)
    assert run(*command, tiled, *tiles) == run(*command, tiled, *tiles)
    assert json.loads((tiled / "run.json").read_text())["image_options"] == {"max_tiles": 4}
    for arguments in ([whole, *tiles], [tiled], [tiled, "--image-option", "max_tiles=9"]):
        with pytest.raises(InputError, match="image_options"):
            run(*command, *arguments)
    table = run("compare", whole, tiled, "--report", tmp_path / "report.html")
    assert " 18.0 " in table and " 54.0 " in table
    assert "<td>54.0</td>" in (tmp_path / "report.html").read_text()


def test_a_curation_records_them_and_gives_them_to_the_model_that_sees_the_images(checkpoint, data, tmp_path):
    out = tmp_path / "out"
    command = ["curate", data, "--model", checkpoint, "--step", "describe", "--max-new-tokens", 2, "--output", out]
    with pytest.raises(InputError, match="No row was kept"):  # A random model's description is cut off.
        run(*command, "--image-option", "max_tiles=4")
    assert json.loads((out / "curation.json").read_text())["image_options"] == {"max_tiles": 4}
    with pytest.raises(InputError, match="image_options"):
        run(*command)

    describer, views = tiny_families.build("smolvlm"), []
    describer[0].get_encoder("image").register_forward_hook(lambda _, args, output: views.append(len(output[0])))
    options = {"image_options": {"do_image_splitting": False}, "max_new_tokens": 2}
    reader = tiny_families.build("gemma4")  # It has no such option.
    vilamr.curate(*reader, data, tmp_path / "two", steps=["describe", "group"], describer=describer, **options)
    assert views == [1]
    with pytest.raises(InputError, match="takes effect in the step 'describe'"):
        vilamr.curate(*describer, data, tmp_path / "none", steps="group", **options)


def test_check_counts_the_default_models_tokens_under_them(parts, data, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "DEFAULT_DONOR", str(parts.smolvlm))
    saved = tiny.save(tmp_path / "graft", *vilamr.graft(parts.smolvlm, parts.conv_tower, max_tiles=4))
    tiles = ["--image-option", "max_tiles=4"]
    assert run("check", data, *tiles) == run("check", data, "--model", saved) != run("check", data)
    with pytest.raises(InputError, match="--no-training"):
        run("check", data, "--no-training", *tiles)
