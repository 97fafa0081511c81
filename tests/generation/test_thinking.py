"""Thinking models, on a tiny Qwen3.5 with its real template and a scripted reply."""

import json

import pytest
import torch
from transformers import AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.generation.mock_endpoint import MockEndpoint, completion, last_text
from tests.training.runs import make_trainer
from transformers_vilamr.chat.thoughts import MARKS, split_thoughts
from transformers_vilamr.generation.endpoint.bodies import sampling_fields
from transformers_vilamr.generation.endpoint.responses import to_completion, to_response
from transformers_vilamr.generation.identity import model_settings
from transformers_vilamr.generation.requests import Request

OPEN, EMPTY = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
ROW = {"image": tiny.image(), "question": "Which?", "choices": ["x", "y"]}
BACK_ENDS = pytest.mark.parametrize("options", [{}, {"min_length": 1}], ids=["engine", "plain"])


def qwen():
    return tiny_families.build("qwen3_5", template="qwen3_5_think")


def make_it_say(model, processor, text):
    """Every turn then gives `text`. Returns a list that fills with the prompts."""
    script, prompts, said = [*processor.tokenizer.encode(text), processor.tokenizer.eos_token_id], [], []

    def listen(_, args):
        if args[0].numel() > 1:
            prompts.append(processor.decode(args[0].flatten()))
            said.clear()

    def speak(_, args, logits):
        said.append(script[len(said)])
        return torch.nn.functional.one_hot(torch.tensor(said[-1]), logits.shape[-1]).to(logits).expand_as(logits) * 50

    model.get_input_embeddings().register_forward_pre_hook(listen)
    model.lm_head.register_forward_hook(speak)
    return prompts


@pytest.mark.parametrize(("opening", "closing"), MARKS.items())
def test_thoughts_are_split_off_however_they_are_marked(opening, closing):
    assert split_thoughts(f"{opening}\nA? No.\n{closing}\n\nB") == ("A? No.", "B")
    assert split_thoughts(f"A? No.{closing}B") == ("A? No.", "B")
    assert split_thoughts(f"{opening}The answer is A. But") == ("The answer is A. But", "")
    assert vilamr.extract_choice(f"{opening}The answer is A. But", ["x", "y"]) is None


@BACK_ENDS
@pytest.mark.parametrize("strategy", ["direct", "cod"])
def test_a_thought_that_is_cut_off_is_neither_an_answer_nor_a_description(strategy, options):
    model, processor = qwen()
    make_it_say(model, processor, "the answer is A. But wait")
    limits = {"max_description_tokens": 20, "thinking": True, **options}
    [reply] = vilamr.generate(model, processor, [ROW], strategy, max_new_tokens=20, **limits)
    assert (reply.answer, reply.text, reply.thoughts) == (None, "", "the answer is A. But")
    assert not reply.description and not vilamr.describe(model, processor, [ROW], **limits)[0]["description"]


@BACK_ENDS
def test_thoughts_are_kept_apart_and_not_streamed(options):
    model, processor = qwen()
    prompts, streamed = make_it_say(model, processor, "Perhaps A.\n</think>\n\nB"), []
    [reply] = vilamr.generate(
        model, processor, [ROW], "cod", thinking=True, on_text=lambda _, text: streamed.append(text), **options
    )
    assert (reply.description, reply.thoughts, reply.text, reply.choice) == ("B", "Perhaps A.", "B", "B")
    assert streamed == ["B", "B"] and prompts[0].endswith(OPEN) and prompts[-1].endswith(OPEN)


@BACK_ENDS
def test_special_tokens_that_are_words_of_a_reply_stay_in_it(options):
    model, processor = qwen()
    make_it_say(model, processor, "<|box_start|>(1,2)<|box_end|><|im_start|><|vision_end|>")
    [reply] = vilamr.generate(model, processor, [{"question": "Where?"}], **options)
    assert reply.text == "<|box_start|>(1,2)<|box_end|>"


@pytest.mark.parametrize(
    ("reply", "settings", "ending"),
    [
        ({"answer": "B"}, {}, EMPTY),
        ({"answer": "B"}, {"thinking": True}, OPEN),
        ({"answer": "B", "reasoning_content": "Hmm."}, {}, OPEN),
        ({"answer": "<think>Hmm.</think>B"}, {}, OPEN),
    ],
)
def test_a_tuned_model_remembers_whether_it_thinks(tmp_path, reply, settings, ending):
    model, processor = qwen()
    trainer = make_trainer(model, processor, tmp_path, [{"question": "Which?", **reply}], **settings)
    target = processor.decode(trainer.data_collator([trainer.train_dataset[0]])["shift_labels"][0])
    assert ("Hmm." in target) == ("Hmm." in str(reply))
    processor = AutoProcessor.from_pretrained(tiny.save(tmp_path / "saved", processor))
    prompts = make_it_say(model, processor, "B")
    vilamr.generate(model, processor, [{"question": "Which?"}])
    assert prompts[0].endswith(ending)


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "assistant", "content": "B", "reasoning_content": "Hmm."},
        {"role": "assistant", "content": "B", "thinking": "Hmm."},
        {"from": "gpt", "value": "<think>\nHmm.\n</think>\n\nB"},
    ],
)
def test_thoughts_in_an_earlier_turn_of_another_tools_file_are_trained(tmp_path, reply):
    question = {"role": "user", "content": "Which?"}
    chat = [question, reply, question, {"role": "assistant", "content": "C"}]
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    model, processor = qwen()
    trainer = make_trainer(model, processor, tmp_path / "out", file)
    target = processor.decode(trainer.data_collator([trainer.train_dataset[0]])["shift_labels"][0])
    assert trainer.args.thinking and target == "\n</think>\n\nC<|im_end|>Hmm.\n</think>\n\nB<|im_end|>"


def test_thoughts_that_the_template_drops_from_the_chat_count_towards_the_limit(tmp_path):
    chat = [{"role": role, "content": "So."} for role in ("user", "assistant") * 2]
    chat[1]["reasoning_content"] = "Hmm. " * 100
    with pytest.raises(ValueError, match="but `max_length` is 200"):
        make_trainer(*qwen(), tmp_path, [{"messages": chat}], max_length=200)


def test_thinking_is_off_for_a_stock_model_and_the_templates_own_for_an_older_checkpoint():
    model, processor = qwen()
    prompts = make_it_say(model, processor, "B")
    vilamr.generate(model, processor, [{"question": "Which?"}])
    processor.tokenizer.init_kwargs["vilamr_prompts"] = {"strategy": "direct"}
    vilamr.generate(model, processor, [{"question": "Which?"}])
    assert prompts[0].endswith(EMPTY) and prompts[1].endswith(OPEN)


def test_thoughts_are_refused_if_thinking_is_off(tmp_path):
    with pytest.raises(ValueError, match="Row 1: its reply has thoughts, but `thinking` is off"):
        make_trainer(*qwen(), tmp_path, [{"question": "?", "answer": "B", "reasoning_content": "Hmm."}], thinking=False)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"num_beams": 2}])
def test_logits_that_are_not_numbers_are_named(assembled, options):
    assembled[0].lm_head.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="logits are NaN"):
        vilamr.generate(*assembled, [{"question": "Why?"}], on_error=lambda *_: None, **options)


def test_an_evaluation_records_thinking_only_where_it_changes_the_prompt(tmp_path):
    model, processor = qwen()
    rows, options = [ROW | {"answer": "A"}], {"max_new_tokens": 2, "strategy": "direct", "output_dir": tmp_path}
    assert "thinking" not in model_settings(model, processor, thinking=True)  # So an earlier release's run resumes.
    vilamr.evaluate(model, processor, rows, **options)
    with pytest.raises(ValueError, match="has `thinking` False"):
        vilamr.evaluate(model, processor, rows, thinking=True, **options)


@pytest.mark.parametrize(
    "message", [{"content": "<think>Perhaps A.</think>B"}, {"content": "B", "reasoning_content": "Perhaps A."}]
)
def test_an_endpoints_thoughts_are_kept_apart(message):
    response = to_response(200, {"choices": [{"message": message, "finish_reason": "stop"}]}, None)
    completion = to_completion(response, Request([], 100, list, "Row 1", 0))
    assert (completion.thoughts, completion.text) == ("Perhaps A.", "B")
    assert sampling_fields({"thinking": False}) == {
        "temperature": 0,
        "chat_template_kwargs": {"enable_thinking": False},
    }


@pytest.mark.parametrize(
    ("greeting", "answers"),
    [("They greet me.</think>Hello.", []), ("<think>They greet me.</think>Hello.", ["A", "A"]), ("Hello.", ["A", "A"])],
)
def test_a_cut_off_thought_that_the_servers_template_opened_is_no_answer(greeting, answers):
    cut_off = completion("The answer is A. But", "length")
    with MockEndpoint() as server:
        server.respond = lambda request: completion(greeting) if "hello" in last_text(request) else cut_off
        rows = [{"question": question, "choices": ["x", "y"]} for question in ("Which?", "And now?")]
        replies = vilamr.generate(vilamr.Endpoint(server.url, "model"), None, rows, "direct", on_error=lambda *_: None)
    assert [reply.answer for reply in replies] == answers and len(server.requests) == 3
