import itertools

import pytest
from transformers import AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr.data.media_inputs import MediaProcessor
from transformers_vilamr.data.messages import media_parts
from transformers_vilamr.data.record import to_record
from transformers_vilamr.training.labels import IGNORED, Labeller

HISTORY = [{"role": "user", "content": "What colour?"}, {"role": "assistant", "content": "red square"}]


@pytest.fixture(params=["bpe", "sentencepiece", "smolvlm", "llava"])
def processor(request, parts, tmp_path):
    if request.param in ("smolvlm", "llava"):
        return AutoProcessor.from_pretrained(getattr(parts, request.param))
    tokenizer = tiny.sentencepiece_tokenizer() if request.param == "sentencepiece" else None
    return vilamr.assemble(tiny.language_model(tmp_path, tokenizer=tokenizer), parts.vision_tower, parts.conv_tower)[1]


def label(processor, row, **options):
    labeller = Labeller(processor, vilamr.Prompts(), **options)
    messages = labeller.messages(to_record(row, 0))
    texts = [MediaProcessor(processor).prepare(part).text for part in media_parts(messages)]
    return labeller.label(messages, texts), messages, labeller.chat


def supervised(processor, labels):
    """Each run of labels, as its text and its last token."""
    runs = [list(run) for is_ignored, run in itertools.groupby(labels, IGNORED.__eq__) if not is_ignored]
    return [(processor.decode(run[:-1]).strip(), run[-1]) for run in runs]


@pytest.mark.parametrize("num_images", [0, 1, 2])
def test_labels_are_the_replies_and_their_stop_tokens(processor, num_images):
    row = {"images": [tiny.image()] * num_images, "history": HISTORY, "question": "And?", "answer": "the scene"}
    tokens, messages, chat = label(processor, row)
    stop = chat.stop_token_id
    assert stop == processor.tokenizer.eos_token_id
    assert supervised(processor, tokens.labels) == [("red square", stop), ("the scene", stop)]

    [prompt] = tiny.encode(processor, messages[:-1]).input_ids.tolist()
    assert tokens.ids[: len(prompt)] == prompt
    assert tokens.labels[len(prompt) - 1 :] == [IGNORED, *tokens.ids[len(prompt) :]]


def test_control_tokens_in_a_target_stay_text(processor):
    text = f"an <image> and {processor.tokenizer.eos_token} here"
    tokens, _, chat = label(processor, {"question": text, "answer": text})
    assert processor.image_token_id not in tokens.ids
    assert supervised(processor, tokens.labels) == [(text, chat.stop_token_id)]


def test_a_prompts_own_replies_are_not_trained(processor):
    row = {"prompt": [*HISTORY, {"role": "user", "content": "And?"}], "completion": "the scene"}
    assert [text for text, _ in supervised(processor, label(processor, row)[0].labels)] == ["the scene"]


def test_plain_captions_have_no_chat_text(assembled):
    processor = assembled[1]
    tokens, _, _ = label(
        processor, {"image": tiny.image(), "question": "Describe.", "answer": "Blocks"}, plain_captions=True
    )
    assert processor.decode(tokens.ids) == "<image>" * 18 + "Blocks<|im_end|>"
    assert tokens.labels == [IGNORED] * 18 + tokens.ids[18:]
