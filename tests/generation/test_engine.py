import functools
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForMultimodalLM, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.generation.reference import mixed_examples, outcomes, plain_reply
from transformers_vilamr.chat.media_inputs import MediaProcessor
from transformers_vilamr.generation.engine.backend import EngineBackend
from transformers_vilamr.generation.engine.cache import KeyValueCache
from transformers_vilamr.generation.engine.runner import Runner
from transformers_vilamr.generation.engine.sampling import Choice
from transformers_vilamr.generation.plain import PlainBackend
from transformers_vilamr.runtime.devices import default_device

pytestmark = pytest.mark.equivalence

LIMITS = {"max_new_tokens": 12, "max_description_tokens": 10}
STRATEGIES = ["direct", "cot", "cod", "cod+cot"]


def stopping_early(model):
    """Random models never stop. With many stop tokens, the replies get uneven lengths."""
    stop = model.generation_config.eos_token_id
    model.generation_config.eos_token_id = [*(stop if isinstance(stop, list) else [stop]), *range(10, 240, 11)]
    return model.eval().to(default_device())


def assert_equals_plain_generate(model, processor, strategy, examples=None, batch_size=None, **options):
    examples = examples or mixed_examples()
    replies = vilamr.generate(model, processor, examples, strategy, batch_size=batch_size, **LIMITS, **options)
    assert outcomes(replies) == [plain_reply(model, processor, row, strategy, **LIMITS, **options) for row in examples]
    assert len({reply.text for reply in replies}) >= 3
    return replies


@pytest.fixture
def engine_only(monkeypatch):
    monkeypatch.setattr(PlainBackend, "run", lambda *_: pytest.fail("The plain path was taken."))


@pytest.mark.parametrize("batch_size", [None, 1, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_batched_equals_plain_calls_one_by_one(assembled, engine_only, strategy, batch_size):
    model, processor = assembled
    processor.tokenizer.padding_side = "right"
    assert_equals_plain_generate(stopping_early(model), processor, strategy, batch_size=batch_size)


def test_cod_from_the_cache_equals_two_plain_calls_with_whole_and_cut_descriptions(assembled, engine_only):
    examples = [{"images": [tiny.image(seed)], "question": "Why?"} for seed in range(12)]
    replies = assert_equals_plain_generate(stopping_early(assembled[0]), assembled[1], "cod", examples)
    assert {reply.description_finish_reason for reply in replies} == {"stop", "length"}
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_stock_models_equal_plain_generate(stock_models, engine_only, family, strategy):
    folder = stock_models(family)
    model = stopping_early(AutoModelForMultimodalLM.from_pretrained(folder))
    assert_equals_plain_generate(model, AutoProcessor.from_pretrained(folder), strategy, batch_size=4)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_audio_equals_plain_generate(stock_models, clips, engine_only, strategy):
    folder = stock_models("qwen2_audio")
    model, processor = (
        stopping_early(AutoModelForMultimodalLM.from_pretrained(folder)),
        AutoProcessor.from_pretrained(folder),
    )
    examples = [{"audios": [clip], "question": "Which digit?"} for clip in clips]
    examples += [
        {"question": "No sound?"},
        {"audios": clips[:2], "question": "Same?"},
        {"audios": clips[0], "question": "Who?"},
    ]
    replies = assert_equals_plain_generate(model, processor, strategy, examples, batch_size=4)
    assert len({(reply.description, reply.text) for reply in replies[:10]}) > 5


def test_tiles_and_adapters_equal_plain_generate(parts, engine_only):
    model, processor = vilamr.graft(parts.smolvlm, parts.conv_tower, max_tiles=4, dtype=torch.float32)
    model = get_peft_model(stopping_early(model), LoraConfig(init_lora_weights=False))
    assert_equals_plain_generate(model, processor, "cod")


def test_an_adapter_that_starts_at_certain_tokens_equals_plain_generate(assembled):
    model, processor = assembled
    invocation = processor.tokenizer.encode("<|im_start|>assistant", add_special_tokens=False)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=".*language_model.*_proj",
        init_lora_weights=False,
        alora_invocation_tokens=invocation,
    )
    assert_equals_plain_generate(get_peft_model(stopping_early(model), config), processor, "direct")


@pytest.mark.parametrize("name", ["layers.0", "layers.1.mlp"])
def test_a_forward_that_the_caller_wrapped_counts(assembled, name):
    module = assembled[0].get_decoder().get_submodule(name)
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda *args, **kwargs: -forward(*args, **kwargs))
    assert_equals_plain_generate(stopping_early(assembled[0]), assembled[1], "direct", mixed_examples()[:5])


@pytest.mark.parametrize(
    ("model_type", "config", "is_plain"),
    [
        ("gpt2", {}, False),
        ("qwen3", {"head_dim": 8}, False),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 8, "tie_word_embeddings": False}, False),
        ("mistral", {"sliding_window": 8}, False),
        ("gemma2", {"head_dim": 8, "sliding_window": 8, "tie_word_embeddings": False}, True),
    ],
)
def test_each_language_model_takes_the_path_that_suits_it(parts, tmp_path, monkeypatch, model_type, config, is_plain):
    monkeypatch.setattr(EngineBackend if is_plain else PlainBackend, "run", lambda *_: pytest.fail("Wrong path."))
    folder = tiny.language_model(tmp_path, model_type, **config)
    model, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    assert_equals_plain_generate(stopping_early(model), processor, "cod")


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.5}, {"num_beams": 2}, {"no_repeat_ngram_size": 2}])
def test_generation_options_are_applied(assembled, options):
    batch_size = 1 if "no_repeat_ngram_size" in options else None  # Stock `generate` counts padding among the n-grams.
    assert_equals_plain_generate(stopping_early(assembled[0]), assembled[1], "cod", batch_size=batch_size, **options)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
def test_an_image_is_encoded_and_read_once_however_many_questions(assembled, strategy):
    model, processor = assembled
    views, placeholders = [], []
    model.model.vision_tower.register_forward_pre_hook(lambda _, args: views.append(len(args[0])))
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: placeholders.append(int((args[0] == model.config.image_token_id).sum()))
    )
    examples = [{"images": [tiny.image(seed % 2)], "question": f"Question {seed}?"} for seed in range(6)]
    vilamr.generate(model, processor, examples, strategy, **LIMITS)
    assert (sum(views), sum(placeholders)) == (2, 2 * model.config.image_seq_length)


def test_turn_two_reads_only_what_follows_the_description(assembled):
    model, processor = assembled
    [word] = processor.tokenizer.encode(" square")
    model.generation_config.suppress_tokens = [token for token in range(model.lm_head.out_features) if token != word]
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0][0].tolist()))
    # The template drops the space before the first word, which is therefore tokenised anew.
    processor.chat_template = processor.chat_template.replace("'\n' + message['content']", "' ' + message['content']")
    processor.chat_template = processor.chat_template.replace("assistant\n", "assistant")
    example = {"images": [tiny.image()], "question": "Why?", "instruction": ""}
    vilamr.generate(model, processor, [example], "cod", max_new_tokens=1, max_description_tokens=8)
    assert processor.decode(fed[-1]) == " square<|im_end|>\n<|im_start|>user Why?<|im_end|>\n<|im_start|>assistant"


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_running_out_of_memory_halves_the_batch_and_loses_nothing(assembled, options):
    model, processor = assembled
    examples = mixed_examples()[2:]  # The first rows share a batch on either path. A row alone cannot be halved.
    expected = vilamr.generate(stopping_early(model), processor, examples, "cod", **LIMITS, **options)
    calls = iter(range(10_000))

    def fail_once(*_):
        if next(calls) == 5:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.model.language_model.layers[1].register_forward_pre_hook(fail_once)
    assert vilamr.generate(model, processor, examples, "cod", **LIMITS, **options) == expected
    assert next(calls) > 6


@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 9}])
def test_the_batch_grows_back_after_memory_ran_out(assembled, options):
    model, processor = assembled
    sizes = []

    def fail_at_first(_, args, output):
        sizes.append(output.shape[:-1].numel())
        if len(sizes) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.lm_head.register_forward_hook(fail_at_first)
    examples = [{"question": f"{number}?", "instruction": ""} for number in range(14)]
    vilamr.generate(model, processor, examples, "direct", max_new_tokens=1, batch_size=2, **options)
    assert sizes == [2, *[1] * 8, 2, 2, 2]


def test_a_row_that_runs_out_of_memory_as_it_joins_is_not_lost(assembled, monkeypatch):
    examples = [{"image": tiny.image(number), "question": "Why?"} for number in range(4)]
    expected = vilamr.generate(*assembled, examples, "direct", **LIMITS)
    calls, prepare = iter(range(10)), MediaProcessor.prepare

    def fail_once(*arguments):
        if next(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return prepare(*arguments)

    monkeypatch.setattr(MediaProcessor, "prepare", fail_once)
    assert vilamr.generate(*assembled, examples, "direct", **LIMITS) == expected


def test_a_generated_placeholder_is_not_taken_for_an_image_even_after_starting_over(assembled, monkeypatch):
    model, processor = assembled
    placeholder, [word] = model.config.image_token_id, processor.tokenizer.encode(" square")
    errors = [torch.OutOfMemoryError("CUDA out of memory.")]

    def choose(logits, running):
        if len(running) == 4 and errors:
            raise errors.pop()
        return [Choice(word if one.ids[-1] in (placeholder, word) else placeholder, 0) for one in running]

    monkeypatch.setattr("transformers_vilamr.generation.engine.scheduler.choose", choose)
    examples = [{"images": [tiny.image(seed)], "question": "Why?"} for seed in range(4)]
    replies = vilamr.generate(model, processor, examples, "direct", temperature=1.0, **LIMITS)
    assert [reply.text.count("square") for reply in replies] == [11] * 4 and not errors


def test_little_free_memory_makes_the_batch_small(assembled, monkeypatch):
    model, processor = assembled
    expected = vilamr.generate(model, processor, mixed_examples(), "cod", **LIMITS)
    monkeypatch.setattr("transformers_vilamr.generation.engine.scheduler.free_memory", lambda _: 1000)
    sizes, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda runner, running: sizes.append(len(running)) or step(runner, running))
    assert vilamr.generate(model, processor, mixed_examples(), "cod", **LIMITS) == expected
    assert set(sizes) == {1}


def test_contexts_for_which_there_is_no_room_are_prefilled_again(assembled, monkeypatch):
    model, processor = assembled
    expected = vilamr.generate(model, processor, mixed_examples(), "cod", **LIMITS)
    # The KV cache takes all the memory that was free at the start.
    free = iter([10**9])
    monkeypatch.setattr("transformers_vilamr.generation.engine.scheduler.free_memory", lambda _: next(free, 0))
    monkeypatch.setattr(KeyValueCache, "save", lambda *_: pytest.fail("A copy would run out of memory."))
    assert vilamr.generate(model, processor, mixed_examples(), "cod", **LIMITS) == expected


def test_sampling_is_seeded_and_independent_of_the_batch(assembled):
    def sample(**options):
        return outcomes(vilamr.generate(*assembled, mixed_examples(), "cod", temperature=1.0, **LIMITS, **options))

    assert sample(seed=1) == sample(seed=1, batch_size=2) != sample(seed=2)
    assert sample(seed=1, top_k=1) == outcomes(vilamr.generate(*assembled, mixed_examples(), "cod", **LIMITS))


@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen3_vl"])
def test_an_unknown_family_gets_the_plain_path(stock_models, monkeypatch, family):
    monkeypatch.setattr("transformers_vilamr.runtime.families.FAMILIES", {})
    monkeypatch.setattr(EngineBackend, "run", lambda *_: pytest.fail("The engine was used."))
    folder = stock_models(family)
    model = stopping_early(AutoModelForMultimodalLM.from_pretrained(folder))
    assert_equals_plain_generate(model, AutoProcessor.from_pretrained(folder), "cod", batch_size=4)


def test_stop_strings_end_each_row_by_itself(assembled):
    model, processor = assembled
    whole = vilamr.generate(model.to(default_device()), processor, mixed_examples(), "direct", **LIMITS)
    stop = max(re.findall("[a-z]+", whole[0].text[:12]), key=len)
    replies = assert_equals_plain_generate(model, processor, "direct", stop_strings=stop)
    assert [reply.finish_reason for reply in replies] == ["stop" if stop in each.text else "length" for each in whole]
    assert replies[0].new_tokens < max(reply.new_tokens for reply in replies)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["vilamr", "qwen2_5_vl"])
def test_in_half_precision_logits_are_as_close_to_float32_as_plain_calls_are(
    checkpoint, stock_models, device, engine_only, family, dtype
):
    folder = checkpoint if family == "vilamr" else stock_models(family)
    processor, limits = AutoProcessor.from_pretrained(folder), {"max_new_tokens": 3, "max_description_tokens": 3}
    [word] = processor.tokenizer.encode(" square")

    def every_steps_logits(dtype, run):
        model, logits = AutoModelForMultimodalLM.from_pretrained(folder, dtype=dtype).to(device), []
        # Rounding may change a choice, and the texts would then part. So only one token is allowed.
        model.generation_config.suppress_tokens = sorted(set(range(model.lm_head.out_features)) - {word})
        model.lm_head.register_forward_hook(lambda _, args, output: logits.append(output.flatten(0, -2).clone()))
        run(model)
        return torch.cat(logits).float()

    def one_by_one(model):
        for row in mixed_examples():
            plain_reply(model, processor, row, "cod", **limits)

    def batched(model):
        vilamr.generate(model, processor, mixed_examples(), "cod", **limits)

    exact = every_steps_logits(torch.float32, one_by_one)
    # The engine takes its steps in another order, so each is compared with the nearest.
    ours, plain = (torch.cdist(exact, every_steps_logits(dtype, run)).amin(1) for run in (batched, one_by_one))
    assert 0 < ours.mean() < 2 * plain.mean()
    assert ours.max() < 4 * plain.max()


@pytest.mark.parametrize(("model_type", "options", "is_graft"), tiny_families.GRAFTS_AND_STOCK)
def test_todays_families_equal_plain_generate_and_encode_an_image_once(
    parts, model_type, options, is_graft, monkeypatch
):
    model, processor = tiny_families.graft_or_stock(model_type, options, is_graft, parts.conv_tower)
    has_engine = not model_type.startswith(tiny_families.WITHOUT_OUR_ATTENTION)
    monkeypatch.setattr(PlainBackend if has_engine else EngineBackend, "run", lambda *_: pytest.fail("Wrong path."))
    examples = mixed_examples()[:7]
    assert_equals_plain_generate(stopping_early(model), processor, "cod", examples, batch_size=4)

    encoded, encode = [], type(model.model).get_image_features
    counting = functools.wraps(encode)(lambda *args, **kwargs: encoded.append(1) or encode(*args, **kwargs))
    monkeypatch.setattr(type(model.model), "get_image_features", counting)
    vilamr.generate(model, processor, [examples[0], examples[3]], "auto", confidence_threshold=1, **LIMITS)
    assert len(encoded) == 1


@pytest.mark.parametrize("model_type", ["qwen3_5", "lfm2_vl", "gemma4"])
def test_an_image_and_its_description_are_prefilled_once_for_all_questions(model_type):
    model, processor = tiny_families.build(model_type)
    word, fed = processor.tokenizer.convert_tokens_to_ids("~"), []
    model.generation_config.suppress_tokens = [token for token in range(model.lm_head.out_features) if token != word]
    model.model.register_forward_pre_hook(
        lambda _, args, inputs: fed.extend(inputs["input_ids"][0].tolist()), with_kwargs=True
    )
    examples = [{"images": [tiny.image()], "question": f"Question {number}?"} for number in range(5)]
    vilamr.generate(model, processor, examples, "cod", max_new_tokens=1, max_description_tokens=30)
    one_image = tiny.encode(processor, tiny.chat("?", tiny.image())).input_ids[0].tolist()
    assert fed.count(model.config.image_token_id) == one_image.count(model.config.image_token_id)
    # Qwen3.5's template rewrites the turn, so the description is generated, and then read once more.
    assert fed.count(word) <= (2 * 30 if model_type == "qwen3_5" else 30 + 5)


def test_experts_whose_product_waits_for_the_gpu_equal_plain_generate(engine_only):
    model, processor = tiny_families.build("qwen3_vl_moe")
    model.set_experts_implementation("grouped_mm")
    assert_equals_plain_generate(stopping_early(model), processor, "cot", mixed_examples()[:5])
