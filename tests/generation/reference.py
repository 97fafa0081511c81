"""The strategies done the slow way: one example at a time, through stock `apply_chat_template` and `generate`."""

from tests import tiny
from transformers_vilamr import Prompts, media
from transformers_vilamr.chat.messages import description_request, to_messages
from transformers_vilamr.chat.thoughts import split_thoughts
from transformers_vilamr.data.record import has_media, to_record

KEPT_TOKENS = {"<|box_start|>", "<|box_end|>", "<|channel>", "<channel|>"}


def plain_call(model, processor, messages, max_new_tokens, **options):
    def decode(part):
        if part["type"] == "image":
            return media.load_image(part["image"])
        return media.load_audio(part["audio"], processor.feature_extractor.sampling_rate)

    decoded = [
        {
            "role": message["role"],
            "content": [
                part if part["type"] == "text" else part | {part["type"]: decode(part)} for part in message["content"]
            ],
        }
        for message in messages
    ]
    inputs = tiny.encode(processor, decoded).to(model.device)
    options = {"max_new_tokens": max_new_tokens, "do_sample": False} | options
    output = model.generate(**inputs, tokenizer=processor.tokenizer, **options)
    ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    stop = model.generation_config.eos_token_id
    stopped = ids[-1] in (stop if isinstance(stop, list) else [stop])
    tokens = processor.tokenizer.convert_ids_to_tokens(ids[: len(ids) - stopped])
    special = {token.content for token in processor.tokenizer.added_tokens_decoder.values() if token.special}
    spoken = [id for id, token in zip(ids, tokens, strict=False) if token not in special - KEPT_TOKENS]
    return split_thoughts(processor.decode(spoken)).reply, len(ids)


def plain_reply(model, processor, example, strategy, max_new_tokens, max_description_tokens, **options):
    """(description, text, new_tokens)"""
    record, prompts, description = to_record(example, 0), Prompts(), None
    if "cod" in strategy and has_media(record):
        request = description_request(record, prompts)
        description = (
            record["description"] or plain_call(model, processor, request, max_description_tokens, **options)[0]
        )
    messages = to_messages(record, prompts, reason="cot" in strategy, description=description)
    return description, *plain_call(model, processor, messages, max_new_tokens, **options)


def outcomes(replies):
    return [(reply.description, reply.text, reply.new_tokens) for reply in replies]


def mixed_examples():
    """Uneven prompts; no image, one and several; shared images; marks, history and a given description."""
    first, second, third = tiny.image(1), tiny.image(2, (90, 40)), tiny.image(3, (30, 70))
    history = [{"role": "user", "content": "Look."}, {"role": "assistant", "content": "I see."}]
    return [
        {"images": [first], "question": "What colour is the square?", "choices": ["red", "green"]},
        {"question": "And with no image at all, what then?"},
        {"images": [second], "question": "What colour is the square?", "choices": ["red", "green"]},
        {"images": [first], "question": "Why?", "context": "A rather long context. " * 5},
        {"images": [second, third], "question": "Is <b> larger than <a>?", "image_marks": ["<a>", "<b>"]},
        {"images": [third], "question": "What else?", "history": history, "system": "Be brief."},
        {"images": [third], "question": "Sure?", "description": "Blocks of colour."},
        {"images": [third], "question": "Really sure?", "description": "Blocks of colour."},
        {"images": [first, second], "question": "Which?"},
    ]
