"""The converted model computes, and is prompted, as the authors' code does."""

import gzip
import itertools
import json

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor
from transformers.image_utils import OPENAI_CLIP_STD
from trl import SFTConfig, SFTTrainer

import transformers_vilamr as vilamr
from tests import tiny
from tests.conversion.fork import IMAGE_ID, Reference
from tests.conversion.made_up import LLAMA3_OPENING, fork_ids, fork_pixels
from transformers_vilamr.chat.messages import to_messages, to_training_messages
from transformers_vilamr.chat.template import ChatTemplate
from transformers_vilamr.data.record import to_record

ONE_PIXEL_LEVEL = 1.01 / 255 / min(OPENAI_CLIP_STD)
TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Bye"), ("assistant", "Bye.")]


def with_placeholders(ids, processor, length=600):
    return [new for token in ids for new in ([processor.image_token_id] * length if token == IMAGE_ID else [token])]


@torch.no_grad()
def assert_gives_the_expected_outputs(converted):
    model, processor = converted.load()
    expected = load_file(converted.folder / "expected.safetensors")
    for index, case in enumerate(converted.cases):
        image = Image.open(converted.folder / case["image"])
        inputs = tiny.encode(processor, tiny.chat(case["question"], image))
        assert inputs.input_ids[0].tolist() == with_placeholders(case["input_ids"], processor)

        logits = expected[f"{index}.last_logits"]
        torch.testing.assert_close(model(**inputs).logits[0, -16:, :-1], logits, atol=5e-3, rtol=0)

        pixels = inputs["pixel_values"] = fork_pixels(image)
        torch.testing.assert_close(pixels[0, :, ::7, ::7], expected[f"{index}.pixel_values_every_7th"])
        features = model.get_image_features(pixels).pooler_output[0]
        torch.testing.assert_close(features, expected[f"{index}.image_features"], atol=1e-4, rtol=0)
        torch.testing.assert_close(model(**inputs).logits[0, -16:, :-1], logits, atol=1e-4, rtol=0)


def test_ids_features_and_logits_are_those_of_the_forks_method(converted):
    assert_gives_the_expected_outputs(converted)


def test_ids_features_and_logits_are_the_authors(authors_converted):
    assert_gives_the_expected_outputs(authors_converted)


@pytest.mark.parametrize("size", [(101, 50), (50, 101)])
@torch.no_grad()
def test_odd_padding_keeps_both_edges(converted, size):
    pixels = np.full((size[1], size[0], 3), 128, dtype=np.uint8)
    pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1] = (200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 40)
    image, case = Image.fromarray(pixels), converted.cases[0]
    model, processor = converted.load()
    inputs = tiny.encode(processor, tiny.chat(case["question"], image))
    torch.testing.assert_close(inputs.pixel_values, fork_pixels(image), atol=2 * ONE_PIXEL_LEVEL, rtol=0)

    input_ids = torch.tensor([with_placeholders(case["input_ids"], processor)])
    expected = model(input_ids, fork_pixels(image)).logits[0, -16:]
    torch.testing.assert_close(model(**inputs).logits[0, -16:], expected, atol=5e-3, rtol=0)


@torch.no_grad()
def test_the_added_token_is_never_generated(converted):
    model, processor = converted.load()
    assert model.generation_config.suppress_tokens == [processor.image_token_id] == [model.config.image_token_id]
    logits = model(torch.arange(1, 40)[None]).logits
    torch.testing.assert_close(logits[..., -1], logits[..., :-1].mean(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("benchmark", ["gd_vcr", "geoqa", "mm_bench", "wemath"])
def test_prompts_are_the_released_ones(authors_converted, shared_data, benchmark):
    converted, folder = authors_converted, shared_data / "released-predictions" / benchmark
    questions = json.loads(gzip.decompress((folder / "questions.json.gz").read_bytes()))
    predictions = [
        json.loads(line) for line in gzip.decompress((folder / "predictions.jsonl.gz").read_bytes()).splitlines()
    ]
    processor = AutoProcessor.from_pretrained(converted.output)
    chat, prompts = ChatTemplate(processor), vilamr.Prompts.from_processor(processor)
    case, image = converted.cases[0], tiny.image()
    opening, closing = case["prompt"].split(f"<image>\n{case['question']}")

    for index, (question, prediction) in enumerate(zip(questions, predictions, strict=True)):
        row = {"images": [image], "choices": question["choice"]} | {k: question[k] for k in ("question", "context")}
        # Eight We-Math rows have empty options, for which the authors write "None". We add no text to a record.
        row["choices"] = [choice or "None" for choice in row["choices"]]
        if benchmark == "geoqa":
            row["instruction"] = prediction["prompt"].rpartition("\n")[2]
        text = chat.render(to_messages(to_record(row, index), prompts, reason=True), add_generation_prompt=True)
        released = opening + prediction["prompt"] + closing
        if converted.folder.name == "vicuna":
            assert text == "<s> " + released.replace("<image>", "<image> ")
        else:
            assert text == released
        if index % 100 == 0:
            assert chat.tokenize(text) == with_placeholders(
                fork_ids(converted.checkpoint, released), processor, length=1
            )


def test_generate_answers_the_released_prompt_by_default(converted):
    model, processor = converted.load()
    case, image = converted.cases[0], Image.open(converted.folder / "image0.png")
    example = {"images": [image], "question": "What animal is in the image?", "choices": ["a cat", "a dog"]}
    [reply] = vilamr.generate(model, processor, [example], max_new_tokens=8)

    instruction = vilamr.Prompts.from_processor(processor).reason_choice
    ids = fork_ids(converted.checkpoint, case["prompt"].replace(case["question"], f"{case['question']}\n{instruction}"))
    input_ids = torch.tensor([with_placeholders(ids, processor)])
    pixel_values = processor.image_processor(image, return_tensors="pt").pixel_values
    output = model.generate(input_ids, pixel_values=pixel_values, max_new_tokens=8)[0, input_ids.shape[1] :]
    assert (reply.strategy, reply.text) == ("cot", processor.decode(output, skip_special_tokens=True).strip())


def test_training_replies_end_as_the_released_ones(converted):
    prompts = vilamr.Prompts.from_processor(AutoProcessor.from_pretrained(converted.output))
    row = {"question": "Which?", "choices": ["this", "that"], "answer": "B", "rationale": "Not this."}
    assert to_training_messages(to_record(row, 0), prompts)[-1]["content"][0]["text"] == "Not this.\n###\nANSWER: B"


def test_string_content_and_rendering_first_give_the_same_ids(converted):
    processor, case = AutoProcessor.from_pretrained(converted.output), converted.cases[0]
    messages = [{"role": "user", "content": f"<image>\n{case['question']}"}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    [ids] = processor(tiny.image(), text).input_ids
    assert list(ids) == with_placeholders(case["input_ids"], processor)


def test_several_turns_and_a_system_prompt(converted):
    processor = AutoProcessor.from_pretrained(converted.output)
    text = processor.apply_chat_template([{"role": role, "content": content} for role, content in TURNS])
    if converted.folder.name == "vicuna":
        assert text == "<s> Be brief. USER: Hi ASSISTANT: Yes?</s>USER: Bye ASSISTANT: Bye.</s>"
    else:
        later = [f"<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>" for role, content in TURNS[1:]]
        assert text == f"{LLAMA3_OPENING}Be brief.<|eot_id|>{''.join(later)}"


def test_several_turns_are_written_as_by_llama_3s_own_template(shared_data, made_up_release, tmp_path):
    reference = Reference(made_up_release("llama3"), tmp_path)
    reference.convert()
    processor = AutoProcessor.from_pretrained(reference.output)
    settings = json.loads((shared_data / "research-checkpoint/llama3/checkpoint/tokenizer_config.json").read_text())
    messages = [{"role": role, "content": content} for role, content in TURNS]
    theirs = processor.tokenizer.apply_chat_template(messages, chat_template=settings["chat_template"], tokenize=False)
    assert processor.apply_chat_template(messages) == theirs


def test_trl_supervises_the_replies_and_their_stop_tokens(converted, tmp_path):
    model, processor = converted.load()
    turns = [("user", "What is it?"), ("assistant", "A cat."), ("user", "Sure?"), ("assistant", "Yes.")]
    row = {"images": [tiny.image()], "messages": [{"role": role, "content": content} for role, content in turns]}
    args = SFTConfig(tmp_path, assistant_only_loss=True, use_cpu=True, bf16=False, report_to=[])
    trainer = SFTTrainer(model, args=args, train_dataset=Dataset.from_list([row]), processing_class=processor)
    batch = trainer.data_collator([trainer.train_dataset[0]])

    runs = itertools.groupby(batch["labels"][0].tolist(), key=lambda label: label != -100)
    replies = [list(run) for supervised, run in runs if supervised]
    assert [processor.decode(reply[:-1]).strip() for reply in replies] == ["A cat.", "Yes."]
    assert all(reply[-1] in model.generation_config.eos_token_id for reply in replies)
    assert batch["input_ids"][0].tolist().count(processor.tokenizer.bos_token_id) == 1


def test_it_loads_in_the_stored_precision_and_saves_again(converted, tmp_path):
    model, processor = AutoModel.from_pretrained(converted.output), AutoProcessor.from_pretrained(converted.output)
    assert model.lm_head.weight.dtype == model.model.vision_tower.dtype == torch.bfloat16
    assert model.config.vision_config.dtype == model.config.text_config.dtype == torch.bfloat16
    assert model.config.source_models["conv_tower"] == "test_convnext"
    folder = tiny.save(tmp_path / "again", model, processor)
    again = tiny.logits(AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder))
    assert torch.equal(again, tiny.logits(model, processor))
