import itertools

import pytest
from transformers import AutoProcessor, GenerationConfig

import transformers_vilamr as vilamr
from tests import tiny
from tests.training.runs import make_trainer
from transformers_vilamr.chat.encoder import IGNORED, ChatEncoder
from transformers_vilamr.data.record import to_record
from transformers_vilamr.training.batches.collator import RecordCollator

HISTORY = [{"role": "user", "content": "What colour?"}, {"role": "assistant", "content": "red square"}]


@pytest.fixture(params=["bpe", "sentencepiece", "smolvlm", "llava"])
def processor(request, parts, tmp_path):
    if request.param in ("smolvlm", "llava"):
        return AutoProcessor.from_pretrained(getattr(parts, request.param))
    tokenizer = tiny.sentencepiece_tokenizer() if request.param == "sentencepiece" else None
    return vilamr.assemble(tiny.language_model(tmp_path, tokenizer=tokenizer), parts.vision_tower, parts.conv_tower)[1]


def label(processor, row, **options):
    encoder = ChatEncoder(processor)
    collator = RecordCollator(encoder=encoder, prompts=vilamr.Prompts(), **options)
    messages = collator.messages(to_record(row, 0))
    return next(collator.encode(messages, encoder.media.prepare)), messages, encoder.template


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


@pytest.mark.parametrize("pack_rows", [True, False])
def test_with_pad_equal_to_eos_the_real_one_is_supervised_and_the_saved_model_stops(assembled, tmp_path, pack_rows):
    model, processor = assembled
    eos, answers = processor.tokenizer.eos_token_id, ["red", "the square " * 5 + "is green"]
    assert processor.tokenizer.pad_token_id == eos
    model.generation_config.eos_token_id = None
    rows = [{"image": tiny.image(), "question": "What?", "answer": answer} for answer in answers]
    trainer = make_trainer(model, processor, tmp_path, rows, pack_rows=pack_rows)
    batch = trainer.data_collator([trainer.train_dataset[0], trainer.train_dataset[1]])

    targets = [[*processor.tokenizer.encode(answer), eos] for answer in answers]
    assert batch["shift_labels"].tolist() == [targets[0] + targets[1]]
    if not pack_rows:
        assert (batch["input_ids"][0, -1], batch["labels"][0, -1]) == (eos, IGNORED)
        assert [row[row != IGNORED].tolist() for row in batch["labels"]] == targets
    trainer.save_model()
    assert eos in GenerationConfig.from_pretrained(tmp_path).eos_token_id


@pytest.mark.parametrize("template", [tiny.CHATML, "{{ bos_token }}" + tiny.CHATML])
def test_training_and_generation_feed_the_stock_prompt_with_one_bos(parts, tmp_path, template):
    folder = tiny.language_model(tmp_path / "lm", tokenizer=tiny.sentencepiece_tokenizer(chat_template=template))
    model, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower)
    row = {"image": tiny.image(), "question": "Hello", "instruction": "", "answer": "red"}
    [prompt] = tiny.encode(processor, tiny.chat("Hello", row["image"])).input_ids.tolist()

    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].flatten().tolist()))
    vilamr.generate(model, processor, [row], "direct", max_new_tokens=1)
    trainer = make_trainer(model, processor, tmp_path, [row])
    [collated] = trainer.data_collator([trainer.train_dataset[0]])["input_ids"].tolist()
    assert fed[0] == collated[: len(prompt)] == prompt
    assert collated.count(processor.tokenizer.bos_token_id) == 1
