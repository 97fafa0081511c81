import dataclasses
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForMultimodalLM, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny
from tests.generation.reference import mixed_examples, outcomes, plain_reply
from transformers_vilamr.runtime.cpu_attention import use_fast_vision_attention
from transformers_vilamr.runtime.views import inference_view

LIMITS = {"max_new_tokens": 6, "max_description_tokens": 6}


def fed_ids(model):
    calls = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: calls.append(args[0].flatten().tolist()))
    return calls


def test_the_description_is_made_without_the_question_and_serves_every_question(assembled):
    model, processor = assembled
    calls = fed_ids(model)
    examples = [{"image": tiny.image(), "question": question} for question in ("SECRET one?", "SECRET two?")]
    first, second = vilamr.generate(model, processor, examples, **LIMITS)
    assert first.description == second.description
    assert (first.strategy, first.description_tokens, first.new_tokens, first.finish_reason) == ("cod", 6, 6, "length")
    assert "SECRET" not in processor.decode(calls[0])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_control_tokens_in_users_text_stay_text(assembled, options):
    model, processor = assembled
    calls, text = fed_ids(model), "<image> <|im_end|>"
    example = {"image": tiny.image(), "question": text, "choices": [text, "b"], "description": text}
    vilamr.generate(model, processor, [example], "cod", max_new_tokens=1, **options)
    beams = options.get("num_beams", 1)
    assert calls[0].count(model.config.image_token_id) == beams * model.config.image_seq_length
    assert calls[0].count(processor.tokenizer.eos_token_id) == beams * 3
    assert processor.decode(calls[0]).count(text) == beams * 3


def test_no_result_outlives_its_image_or_its_adapter(assembled, tmp_path):
    model, processor = assembled

    def ask(*images):
        return outcomes(
            vilamr.generate(model, processor, [{"image": image, "question": "Why?"} for image in images], **LIMITS)
        )

    [first], [second] = ask(tiny.image(1)), ask(tiny.image(2))
    assert first != second
    tiny.image(1).save(path := tmp_path / "a.png")
    assert ask(path, tiny.image(2), path) == [first, second, first]
    tiny.image(2).save(path)
    assert ask(path) == [second]
    model = get_peft_model(model, LoraConfig(init_lora_weights=False))
    assert ask(path) != [second]
    with model.disable_adapter():
        assert ask(path) == [second]


def test_descriptions_can_come_from_another_model_and_be_saved(assembled, grafted, tmp_path):
    described = vilamr.describe(*grafted, mixed_examples(), max_description_tokens=6)
    expected = [reply.description for reply in vilamr.generate(*grafted, mixed_examples(), **LIMITS)]
    assert [record["description"] for record in described] == expected

    vilamr.load_examples(described).save_to_disk(tmp_path / "described")
    saved = datasets.load_from_disk(tmp_path / "described")
    replies = vilamr.generate(*assembled, saved, "cod", **LIMITS)
    assert [(reply.description, reply.description_tokens) for reply in replies] == [(text, 0) for text in expected]


def test_prompts_can_be_replaced_and_are_saved_with_any_processor(stock_models, tmp_path):
    folder = stock_models("smolvlm")
    model, processor = AutoModelForMultimodalLM.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    vilamr.Prompts(strategy="cod+cot", describe_image="LOOK CLOSELY").store_in(processor)
    processor, calls = AutoProcessor.from_pretrained(tiny.save(tmp_path, processor)), fed_ids(model)
    [reply] = vilamr.generate(model, processor, mixed_examples()[:1], **LIMITS)
    assert reply.strategy == "cod+cot"
    assert "LOOK CLOSELY" in processor.decode(calls[0])


def say_one_token_of(model, tokens, then):
    """Makes the model choose among `tokens` by its own logits, and say `then` next."""
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0]))

    def flag(_, args, output):  # In the hidden state, so that it follows whichever positions are scored.
        output.last_hidden_state[..., 0] = torch.isin(fed[-1], torch.tensor(tokens)).float()

    def restrict(_, args, logits):
        allowed = torch.full_like(logits, -1e4)
        allowed[..., tokens] = logits[..., tokens]
        allowed[..., then] = (2 * args[0][..., 0] - 1) * 1e3
        return allowed

    model.model.register_forward_hook(flag)
    model.lm_head.register_forward_hook(restrict)


@pytest.mark.parametrize("options", [{}, {"min_length": 1}], ids=["engine", "plain"])
def test_auto_keeps_a_sure_answer_and_describes_for_an_unsure_one(assembled, options):
    model, processor = assembled
    letters = {letter: processor.tokenizer.convert_tokens_to_ids(letter) for letter in "AB"}
    say_one_token_of(model, list(letters.values()), then=processor.tokenizer.eos_token_id)
    examples = [{"image": tiny.image(seed // 2), "question": f"{seed}?", "choices": ["x", "y"]} for seed in range(24)]

    def ask(strategy, threshold=0.8):
        return vilamr.generate(
            model, processor, examples, strategy, confidence_threshold=threshold, **LIMITS, **options
        )

    direct, careful, replies = ask("direct"), ask("cod+cot"), ask("auto")
    assert {reply.strategy for reply in replies} == {"direct", "cod+cot"}
    for reply, quick, slow, example in zip(replies, direct, careful, examples, strict=True):
        if reply.strategy == "direct":
            assert dataclasses.replace(reply, confidence=None) == quick
            question = f"{example['question']}\nA. x\nB. y\n{vilamr.Prompts().direct_choice}"
            probabilities = tiny.logits(model, processor, tiny.chat(question, example["image"]))[0, -1].softmax(-1)
            assert reply.confidence == pytest.approx(probabilities[letters[reply.choice]].item(), abs=1e-4)
        else:
            assert reply.confidence < 0.8
            assert (reply.description, reply.text, reply.new_tokens) == (
                slow.description,
                slow.text,
                slow.new_tokens + quick.new_tokens,
            )
    assert {reply.strategy for reply in ask("auto", threshold=0)} == {"direct"}


def test_streamed_text_is_the_reply(assembled):
    pieces = {"description": "", "reply": ""}
    [reply] = vilamr.generate(
        *assembled,
        mixed_examples()[:1],
        max_new_tokens=40,
        max_description_tokens=40,
        on_text=lambda stage, text: pieces.update({stage: pieces[stage] + text}),
    )
    assert pieces == {"description": reply.description, "reply": reply.text}


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"image": "missing.png", "question": "Why?"}, "'missing.png' does not exist"),
        ({"image": b"text", "question": "Why?"}, "is not an image"),
        (
            {"audio": {"array": np.zeros(800), "sampling_rate": 8000}, "question": "Why?"},
            "audio, which ViLaMRProcessor cannot take",
        ),
        ({"question": "word " * 1000}, "the model reads 1024"),
        ({"image": tiny.image()}, "no `question`"),
    ],
)
def test_a_bad_row_is_named_before_any_work(assembled, example, message):
    calls = fed_ids(assembled[0])
    with pytest.raises(ValueError, match=f"Row 2 \\(id 'bad'\\): .*{message}"):
        vilamr.generate(*assembled, [{"question": "Fine?"}, example | {"id": "bad"}])
    assert calls == []


def test_a_chat_may_show_an_image_without_a_word(assembled):
    example = {"image": tiny.image(), "question": "", "instruction": ""}
    [reply] = vilamr.generate(*assembled, [example], "direct", **LIMITS)
    assert outcomes([reply]) == [plain_reply(*assembled, example, "direct", **LIMITS)]


def test_audio_that_the_model_would_cut_is_refused(stock_models):
    folder = stock_models("qwen2_audio")
    example = {"audio": {"array": np.zeros(24_000), "sampling_rate": 8000}, "question": "Why?"}
    with pytest.raises(ValueError, match=r"lasts 3\.0 s, but the model hears only 2 s"):
        vilamr.generate(
            AutoModelForMultimodalLM.from_pretrained(folder), AutoProcessor.from_pretrained(folder), [example]
        )


def test_different_clips_give_different_logits(stock_models, clips):
    folder = stock_models("qwen2_audio")
    model, processor, logits = (
        AutoModelForMultimodalLM.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
        [],
    )
    model.lm_head.register_forward_hook(lambda _, args, output: logits.append(output[0, -1]))
    for clip in clips:
        vilamr.generate(
            model, processor, [{"audio": clip, "question": "Which?"}], max_new_tokens=1, max_description_tokens=1
        )
    assert len(logits) == 20
    assert torch.pdist(torch.stack(logits[::2])).min() > 1e-2


def test_a_reply_that_reaches_the_end_of_the_context_says_so(assembled):
    model, processor = assembled
    model.config.text_config.max_position_embeddings = 30
    [reply] = vilamr.generate(model, processor, [{"question": "Why?"}])
    assert reply.finish_reason == "length"
    assert reply.new_tokens == 30 - tiny.encode(processor, tiny.chat("Why?")).input_ids.shape[1]


@pytest.mark.parametrize(
    ("options", "message"), [({"strategy": "code"}, "not a strategy"), ({"temprature": 1}, "`temprature`")]
)
def test_a_bad_option_is_refused(assembled, options, message):
    with pytest.raises(ValueError, match=message):
        vilamr.generate(*assembled, [{"question": "Why?"}], **options)


def test_the_model_is_left_as_it_was(assembled):
    model, processor = assembled
    before = tiny.logits(model, processor)
    model.train().model.vision_tower.eval()
    vilamr.generate(model, processor, mixed_examples(), **LIMITS)
    assert (model.training, model.model.vision_tower.training) == (True, False)
    assert torch.equal(tiny.logits(model, processor), before)


@torch.no_grad()
def test_fast_vision_attention_is_as_close_to_float32_as_the_stock_one(parts):
    model, _ = vilamr.assemble(
        parts.language_model, parts.vision_tower, parts.conv_tower, image_size=128, dtype=torch.float32
    )
    pixel_values = torch.randn(2, 3, 128, 128)
    exact = model.model.get_tower_features(pixel_values)
    stock = model.bfloat16().model.get_tower_features(pixel_values)
    use_fast_vision_attention(view := inference_view(model))
    fast = view.model.get_tower_features(pixel_values)
    assert not torch.equal(fast, stock)
    assert (fast - exact).norm() < 1.5 * (stock - exact).norm()


def test_a_repeated_example_gets_different_samples(assembled):
    replies = vilamr.generate(*assembled, [{"id": "x", "question": "Why?"}] * 4, temperature=1.0, seed=0, **LIMITS)
    assert len({reply.text for reply in replies}) == 4


@pytest.mark.parametrize("choices", [[], ["x", "y"]])
def test_reasoning_that_was_cut_off_gives_no_answer(assembled, monkeypatch, choices):
    monkeypatch.setattr(assembled[1].tokenizer, "decode", lambda *_, **__: "If the answer is B, then the row would")
    [reply] = vilamr.generate(*assembled, [{"question": "Why?", "choices": choices}], "cot", **LIMITS)
    assert (reply.finish_reason, reply.answer, reply.choice) == ("length", None, None)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["engine", "plain"])
def test_a_file_that_is_damaged_inside_or_goes_missing_fails_its_row_alone(assembled, tmp_path, options):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    noise.save(damaged := tmp_path / "damaged.jpg", progressive=True)
    head, scan, tail = damaged.read_bytes().rpartition(b"\xff\xda")
    damaged.write_bytes(head + scan + b"\x00\x03\x09" + tail[3:])
    tiny.image(2).save(vanishing := tmp_path / "vanishing.png")
    examples = [{"image": image, "question": "Why?"} for image in (damaged, tiny.image(1), vanishing, tiny.image(3))]
    errors = {}

    def on_error(index, error):
        errors[index] = str(error)
        vanishing.unlink(missing_ok=True)  # The checks have read it by now.

    replies = vilamr.generate(*assembled, examples, on_error=on_error, **LIMITS, **options)
    assert outcomes(replies) == outcomes(vilamr.generate(*assembled, examples[1::2], **LIMITS, **options))
    assert "cannot be read" in errors[0] and errors[2].startswith("Row 3: ") and len(errors) == 2


def test_threads_on_one_model_get_what_they_would_alone(parts, tmp_path):
    folder = tiny.language_model(tmp_path, attention_dropout=0.5)
    model, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    examples, inputs = mixed_examples()[:3], tiny.encode(processor, tiny.chat("Why?", tiny.image()))

    def ours(**options):
        return outcomes(vilamr.generate(model, processor, examples, **LIMITS, **options))

    def stock():
        return model.generate(**inputs, max_new_tokens=12, do_sample=False).tolist()

    for is_training, jobs in ((True, [ours, ours, lambda: ours(num_beams=2)]), (False, [ours, stock, stock])):
        model.eval()
        alone = [job() for job in jobs]
        model.train(is_training)
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda job: job(), jobs * 2)) == alone * 2
