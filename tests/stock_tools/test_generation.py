import threading

import pytest
import torch
from transformers import TextIteratorStreamer, TextStreamer, pipeline

import transformers_vilamr as vilamr
from tests import tiny

NEW_TOKENS = 6


def chats():
    return [
        tiny.chat("What colour is the square?", tiny.image(0)),
        tiny.chat("Hello"),
        tiny.chat("And these?", tiny.image(1), tiny.image(2)),
    ]


@torch.no_grad()
def greedy(model, processor, chat):
    """The reply's ids, from whole forward passes without a cache."""
    inputs = tiny.encode(processor, chat)
    ids, new_ids = inputs.input_ids, []
    while len(new_ids) < NEW_TOKENS and processor.tokenizer.eos_token_id not in new_ids:
        logits = model.eval()(ids, inputs.get("pixel_values"), use_cache=False).logits[0, -1]
        logits[processor.image_token_id] = -torch.inf
        new_ids.append(int(logits.argmax()))
        ids = torch.cat([ids, torch.tensor([new_ids[-1:]])], dim=1)
    return new_ids


def greedy_text(model, processor, chat):
    return processor.decode(greedy(model, processor, chat), skip_special_tokens=True)


def generate(model, processor, conversations, **options):
    inputs = tiny.encode(processor, conversations, padding=True, padding_side="left")
    return model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options)[:, inputs.input_ids.shape[1] :].tolist()


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2"])
def test_batched_generate_equals_plain_forward_passes(parts, tmp_path, model_type):
    options = {"head_dim": 8} if model_type.startswith(("qwen3", "gemma")) else {}
    folder = tiny.language_model(tmp_path, model_type, tie_word_embeddings=False, **options)
    model, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    for ids, chat in zip(generate(model, processor, chats()), chats(), strict=True):
        expected = greedy(model, processor, chat)
        assert ids[: len(expected)] == expected


@pytest.mark.parametrize("batch_size", [1, 2])
def test_pipeline_answers_chats(assembled, checkpoint, batch_size):
    pipe = pipeline("image-text-to-text", checkpoint, device="cpu")
    # The pipeline cannot batch a row without images with one that has some.
    asked = chats() if batch_size == 1 else chats()[::2]
    outputs = pipe(text=asked, max_new_tokens=NEW_TOKENS, return_full_text=False, batch_size=batch_size)
    assert [output[0]["generated_text"] for output in outputs] == [greedy_text(*assembled, chat) for chat in asked]


def test_pipeline_takes_a_fresh_graft_and_an_image_file(grafted, tmp_path):
    model, processor = grafted
    tiny.image().save(tmp_path / "image.png")
    chat = tiny.chat("What is it?", tiny.image())
    pipe = pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    [output] = pipe(str(tmp_path / "image.png"), text=text, max_new_tokens=NEW_TOKENS, return_full_text=False)
    assert output["generated_text"] == greedy_text(model, processor, chat)


def test_apply_chat_template_tokenises_what_it_renders(assembled):
    _, processor = assembled
    inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image()))
    expected = f"<|im_start|>user\n{'<image>' * 18}\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert processor.decode(inputs.input_ids[0]) == expected
    assert torch.equal(inputs.pixel_values, processor.image_processor(tiny.image(), return_tensors="pt").pixel_values)


def test_streamers_give_the_reply(assembled, capsys):
    chat, options = chats()[0], {"skip_prompt": True, "skip_special_tokens": True}
    tokenizer, expected = assembled[1].tokenizer, greedy_text(*assembled, chat)
    generate(*assembled, chat, streamer=TextStreamer(tokenizer, **options))
    assert capsys.readouterr().out == expected + "\n"

    streamer = TextIteratorStreamer(tokenizer, timeout=60, **options)
    thread = threading.Thread(target=generate, args=(*assembled, chat), kwargs={"streamer": streamer})
    thread.start()
    assert "".join(streamer) == expected
    thread.join()


@pytest.mark.parametrize("max_tiles", [1, 4])
def test_each_beam_sees_its_own_images(assembled, max_tiles):
    model, processor = assembled
    processor.image_processor.max_tiles = max_tiles
    inputs = tiny.encode(processor, chats(), padding=True, padding_side="left")
    beams = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "eos_token_id": None}
    outputs = model.generate(**inputs, **beams, max_new_tokens=4, output_scores=True, return_dict_in_generate=True)
    for index, (ids, score) in enumerate(zip(outputs.sequences[:, -4:], outputs.sequences_scores, strict=True)):
        prompt = tiny.encode(processor, chats()[index // 3])
        logits = model(torch.cat([prompt.input_ids, ids[None]], dim=1), prompt.get("pixel_values")).logits[0, -5:-1]
        torch.testing.assert_close(score, logits.log_softmax(-1)[range(4), ids].sum(), atol=1e-3, rtol=0)


def test_sampling_follows_the_seed_and_never_draws_the_image_token(assembled):
    model, processor = assembled
    assert generate(*assembled, chats(), do_sample=True, top_k=1) == generate(*assembled, chats())

    def sample(seed):
        torch.manual_seed(seed)
        bias = [[[processor.image_token_id], 100.0]]
        return generate(model, processor, chats(), do_sample=True, num_return_sequences=2, sequence_bias=bias)

    assert sample(0) == sample(0) != sample(1)
    assert all(processor.image_token_id not in ids for ids in sample(0))


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}])
def test_faster_decoding_gives_the_same_reply(assembled, options):
    assert generate(*assembled, chats()[2], **options) == [greedy(*assembled, chats()[2])]


@pytest.mark.parametrize("num_beams", [1, 2])
def test_generate_takes_tower_features_for_pixels(assembled, num_beams):
    model, processor = assembled
    inputs = tiny.encode(processor, chats(), padding=True, padding_side="left")
    expected = model.generate(**inputs, max_new_tokens=NEW_TOKENS, num_beams=num_beams)
    inputs["tower_features"] = model.model.get_tower_features(inputs.pop("pixel_values"))
    assert torch.equal(model.generate(**inputs, max_new_tokens=NEW_TOKENS, num_beams=num_beams), expected)
