"""Our prompts and training texts against `apply_chat_template`, under each template that TRL ships for a VLM."""

import functools
import itertools
import random
import re
from pathlib import Path

import pytest
import trl
from transformers.utils.chat_template_utils import render_jinja_template

from tests import tiny
from tests.tiny_families import byte_tokenizer, real_template
from transformers_vilamr import ViLaMRImageProcessor, ViLaMRProcessor
from transformers_vilamr.chat.encoder import IGNORED, ChatEncoder
from transformers_vilamr.chat.thoughts import split_thoughts

TOKEN = re.compile(r"<[|\uff5c/]?[a-zA-Z\u2581_]+[|\uff5c]?>|\[/?[A-Z_]+\]")
EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*|<\|channel>thought\s*<channel\|>")
ANY_THOUGHT = re.compile("<think>.*?</think>", re.DOTALL)
WORDS = ["red", "A", "(1, 2)", "Größe", "3万", "a\nb", "assistant", "Assistant:", "<b>", "{{ x }}", "<|box_start|>"]


def user(text, images=0):
    parts = [*({"type": "image", "image": tiny.image(seed)} for seed in range(images)), {"type": "text", "text": text}]
    return {"role": "user", "content": parts, "trained": False}


def assistant(text, trained=True, **fields):
    return {"role": "assistant", "content": [{"type": "text", "text": text}], "trained": trained, **fields}


def image_token(template):
    """None for a template that takes no images."""
    chats = [[{"role": "user", "content": [{"type": "image"}] * count + user("Why?")["content"]}] for count in (0, 1)]
    without, shown = render_jinja_template(chats, chat_template=template)[0]
    new = [token for token in TOKEN.findall(shown) if token not in without and token != "<reminder>"]
    return new[len(new) // 2] if new else None


def takes_images(path):
    return "training" not in path.stem and "image" in (text := path.read_text()) and image_token(text)


NAMES = sorted(
    path.stem for path in (Path(trl.__file__).parent / "chat_templates").glob("*.jinja") if takes_images(path)
)


@functools.cache
def processor_for(name):
    template = real_template(name)
    chat = [{"role": "system", "content": user("Be brief.")["content"]}, user("Why?"), assistant("So.")]
    [rendered], _ = render_jinja_template([chat], chat_template=template)
    tokens = {*TOKEN.findall(template + rendered), image_token(template), "<|box_start|>"}
    tokenizer = byte_tokenizer(sorted(tokens), bos="<bos>", eos="<eos>")
    return ViLaMRProcessor(ViLaMRImageProcessor(), tokenizer, template, 3, image_token(template))


def stock_text(processor, messages, thinking, **options):
    takes_effort = "enable_thinking" not in processor.chat_template and re.search(
        "[\"']none[\"']", processor.chat_template
    )
    switch = {"reasoning_effort": "high" if thinking else "none"} if takes_effort else {"enable_thinking": thinking}
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, tokenize=False, **switch, **options
    )
    return text.replace(processor.image_token, processor.image_token * 3)


def random_chat(rng, thinking):
    def words(label):
        return " ".join([*rng.choices(WORDS, k=rng.randint(0, 3)), label])

    messages = []
    for turn in range(turns := rng.randint(1, 4)):
        thoughts = {"reasoning_content": words(f"T{turn}")} if thinking and rng.random() < 0.6 else {}
        is_trained = turn == turns - 1 or rng.random() < 0.8
        messages += [user(words("?"), rng.randint(0, 2)), assistant(words(f"R{turn}"), is_trained, **thoughts)]
    return messages


def labelled_runs(chat):
    runs = itertools.groupby(enumerate(chat.labels), lambda pair: pair[1] != IGNORED)
    return [
        (run[0][0], [label for _, label in run])
        for is_labelled, run in ((key, list(run)) for key, run in runs)
        if is_labelled
    ]


def test_the_templates_of_the_main_families_are_found():
    assert {"gemma3", "gemma4_v10", "llava_next", "qwen2_5_vl", "qwen3_5_think", "lfm2_2_5_vl", "smolvlm"} <= set(NAMES)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_prompts_and_training_texts_are_what_the_template_renders(name, thinking):
    processor, rng = processor_for(name), random.Random(name)
    encoder, decode = ChatEncoder(processor, thinking=thinking), processor.tokenizer.decode
    writes_thoughts = "THOUGHT" in stock_text(processor, [user("?"), assistant("R", reasoning_content="THOUGHT")], True)
    for _ in range(3):
        messages = random_chat(rng, thinking and writes_thoughts)
        prompt = stock_text(processor, messages[:-1], thinking, add_generation_prompt=True)
        assert encoder.prompt(messages[:-1], encoder.media.layout).ids == processor.tokenizer.encode(prompt)

        chats = list(encoder.labelled(messages, encoder.media.layout))
        whole = decode(chats[0].ids[: None if encoder.template.closes_replies else -1])
        assert whole.startswith(prompt)
        # One of LFM2's templates keeps an earlier thought in the prompt, and drops it once the reply is there.
        ignored = ANY_THOUGHT if name == "lfm2_2_5_vl_v2" else EMPTY_THOUGHT
        assert ignored.sub("", stock_text(processor, messages, thinking)).startswith(ignored.sub("", whole))

        taught = {}
        for chat in chats:
            for start, labels in labelled_runs(chat):
                assert labels[-1] == encoder.template.stop_token_id
                before, spoken = decode(chat.ids[:start]), decode(labels[:-1]).replace("<|end_message|>", "")
                thoughts, reply = split_thoughts(spoken.replace("< |", "<|"))  # Muse Spark escapes it.
                taught[reply] = thoughts, before
        trained = [index for index, message in enumerate(messages) if message["trained"]]
        assert taught.keys() == {messages[index]["content"][0]["text"] for index in trained}
        for index in trained:
            thoughts, before = taught[messages[index]["content"][0]["text"]]
            reasoning = messages[index].get("reasoning_content", "")
            assert (thoughts or "").startswith(reasoning)
            if reasoning or index in (trained[0], trained[-1]):
                assert before == stock_text(processor, messages[:index], thinking, add_generation_prompt=True)


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_vl", "gemma4_v10", "gemma4"])
@pytest.mark.parametrize("reply", [assistant("<think>\nHmm.\n</think>\n\nB"), assistant("B", reasoning_content="Hmm.")])
def test_thoughts_are_trained_whichever_field_holds_them(name, reply):
    encoder = ChatEncoder(processor_for(name), thinking=True)
    [chat] = encoder.labelled([user("Why?"), reply], encoder.media.layout)
    [(_, labels)] = labelled_runs(chat)
    assert split_thoughts(encoder.tokenizer.decode(labels[:-1])) == ("Hmm.", "B")


def test_a_special_token_that_is_a_word_of_the_reply_stays_a_token():
    encoder = ChatEncoder(processor_for("qwen3_vl"))
    box, *others = encoder.tokenizer.convert_tokens_to_ids(["<|box_start|>", "<|im_start|>", "<|vision_start|>"])
    [chat] = encoder.labelled([user("?"), assistant("<|box_start|>(1,2)<|im_start|><|vision_start|>")], None)
    assert box in chat.labels and not set(others) & set(chat.labels)


@pytest.mark.parametrize("name", ["qwen3_5_think", "smolvlm"])
def test_the_work_grows_in_line_with_the_number_of_turns(name, monkeypatch):
    encoder, sizes = ChatEncoder(processor_for(name), thinking=False), []
    for method in ("render", "tokenize"):
        real = getattr(encoder.template, method)
        monkeypatch.setattr(
            encoder.template,
            method,
            lambda first, real=real, **options: sizes.append(len(first)) or real(first, **options),
        )

    def work(turns):
        sizes.clear()
        chats = list(encoder.labelled([user("Why?"), assistant("So.")] * turns, None))
        assert sum(len(labelled_runs(chat)) for chat in chats) == turns
        return sum(sizes)

    assert work(200) < 11 * work(20)
