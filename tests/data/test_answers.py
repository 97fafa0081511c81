# ruff: noqa: RUF001

import gzip
import json
import random
import time

import pytest

from transformers_vilamr import extract_choice
from transformers_vilamr.chat.answers import extract_answer

CHOICES = ["a red fox", "green", "None", "12.5 cm", "blue sky"]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        ("b.", "B"),
        ("(C)", "C"),
        ("B. green", "B"),
        ("Green.", "B"),
        ("A red fox", "A"),
        ("None", "C"),
        ("Answer: A. No, Answer: B", "B"),
        ("Answer: **D**", "D"),
        ("**Answer:** [D]", "D"),
        ("So the answer is E", "E"),
        ("The answer is: option (B), because it is a leaf.", "B"),
        ("The answer is A because foxes are red.", "A"),
        ("The answer is 12.5 cm. That is all.", "D"),
        ("Reasoning.\n###\nANSWER:\nB", "B"),
        (r"Thus $\boxed{\text{C}}$", "C"),
        ("Answer: B. This answer is based on the leaves.", "B"),
        ("Answer: B. This answer is a guess.", "B"),
        ("The answer is a red fox.", "A"),
        ("Answer: [[B]]", "B"),
        ("Answer: 'B'", "B"),
        ("Answer: _B_", "B"),
        ("<think>The answer is A.</think><answer>B</answer>", "B"),
        ("<think>The answer is A.</think>\n\nB. green", "B"),
        ('{"answer": "B"}', "B"),
        (r"\boxed{12.5\,\text{cm}}", "D"),
        ("### Final Answer\n- B. green", "B"),
        ("答案是B。", "B"),
        ("Answer: green (option B)", "B"),
        ("The answer is most likely green, because it is a leaf.", "B"),
        ("Answer: A. Wait, actually it is B.", "B"),
        ("Answer: A\nSorry, I meant (B).", "B"),
        ("Answer: B. Wait, let me check. Yes.", "B"),
        ("The answer is B. A wrong answer is A.", "B"),
        ("Leaves are green, so option B is the correct answer.", "B"),
        ("I choose B.", "B"),
        ("B. green\n\nLeaves are green.", "B"),
        ("Opposite parts match. So the missing part should be green.", "B"),
        ("The animal is a red fox.", "A"),
        ("The part opposite a blue sky should be green.", "B"),
        ("I looked. Therefore, it is green.", "B"),
        ("It is not a fox, so the answer is B.", "B"),
        ("It cannot be a fox and the answer is B.", "B"),
        ("Answer: B\nFoxes are red.", "B"),
        ("Answer: B. green, I think.", "B"),
        ("So it should not be green.", None),
        ("So it is not green.", None),
        ("So it cannot be that it is green.", None),
        ("It is unlikely that it is green.", None),
        ("I doubt it is green.", None),
        ("Perhaps it should be green.", None),
        ("Assuming it is a leaf, it must be green.", None),
        ("It is false that it is green.", None),
        ("The question asks which leaf is green.", None),
        ("We need to find out which part should be green.", None),
        ("Which leaf is green.", None),
        ("One is a red fox and the other is green.", None),
        ("So the top should be blue sky and the bottom should be green.", None),
        ("The picture shows three leaves. The last leaf is green.", None),
        ("I don't think the answer is B.", None),
        ("I am not sure whether the answer is B.", None),
        ("Maybe the answer is B.", None),
        ("Neither option A nor option B is correct.", None),
        ("If option B is correct, foxes fly.", None),
        ("Answer: B (green) or C", None),
        ("Answer: A. a red fox or B. green", None),
        ("Answer:\nA. a red fox\nB. green", None),
        ("<think>The answer is A. Let me look again at", None),
        ("I cannot tell if it is green.", None),
        ("The first leaf is green. The second is", None),
        ("The first leaf is green", None),
        ("A. a red fox\nB. green", None),
        ("Option A is correct. Option B is correct.", None),
        ("Option A is correct only in autumn.", None),
        ("The answer is A. Actually, B may fit too.", None),
        ("If the answer is A, foxes fly.", None),
        ("Answer: A (or B)", None),
        ("Answer: green (A)", None),
        ("Answer: B is wrong", None),
        ("Answer: D = 5", None),
        ("Answer: E.g. a tree", None),
        ("the answer is based on the picture", None),
        ("Answer: AB", None),
        ("Answer: A or B", None),
        ("Answer: A, C", None),
        ("Answer: F", None),
        ("Answer: A green thing", None),
        ("Answer: A. green", None),
        ("The answer is A. Wait, the answer is not A.", None),
        ("Answer: A. On reflection, Answer: unclear", None),
        ("A. a red fox is unlikely, since the", None),
        ("First look at B, then at", None),
        ("A cat sits there.", None),
        ("I cannot tell.", None),
        ("", None),
    ],
)
def test_extract_choice(text, letter):
    assert extract_choice(text, CHOICES) == letter


@pytest.mark.parametrize(
    "text",
    [
        *("答案是 A 或 B", "答案：A、B", "答案是A，B。", "答案是(A)或(B)", "答案是（A）和（B）都对", "答案：A；B"),
        *(
            "答案是 A 还是 B？",
            "答案是A，或者选项B",
            "答え：A または B",
            "정답: A 또는 B",
            "Answer: A، B",
            "Answer: A أو B",
        ),
        *("Antwort: A oder B", "Réponse : A ou bien B", "Respuesta: A o B", "Ответ: A или B", "Answer: A eller B."),
        *("Answer: A hoặc B", "Answer: A veya B", "Answer: A／B", "Answer: A + B", "Answer: A B", "Answer: A or green"),
        *(
            "我不认为答案是B。",
            "如果答案是A，就错了",
            "错误答案是A",
            r"\boxed{A} or \boxed{B}",
            r"$\boxed{A}$, $\boxed{B}$",
        ),
        "Answer: A, green",
    ],
)
def test_a_reply_that_names_two_options_or_doubts_one_is_unreadable_in_any_language(text):
    assert extract_choice(text, CHOICES) is None


@pytest.mark.parametrize(
    "text",
    [
        *(
            "答案：Ｂ",
            "答案是（B）。A是狐狸。",
            "答案是B，而不是A。",
            "不是狐狸，答案是B。",
            "答案是A。不对，应该是B。",
            "答案：【B】",
        ),
        *("Antwort: B, nicht A.", "Réponse : B", "Ответ: B.", "정답: B", "答えは B。", "Answer: B, not A."),
        *("Answer: B because A is a fox.", "Answer: B (A is a fox)", "The answer is option B, green."),
    ],
)
def test_a_reply_that_settles_on_one_option_is_read_in_any_language(text):
    assert extract_choice(text, CHOICES) == "B"


@pytest.mark.parametrize(
    "piece", [r"\boxed{", "{}", "Answer: A ", ", ", "or ", "答案是", "the answer is ", "*", "\n", "ab "]
)
def test_a_reply_that_repeats_itself_is_read_in_linear_time(piece):
    text, start = r"Answer: \boxed{A} " + piece * 4000, time.process_time()
    extract_choice(text, CHOICES), extract_answer(text), extract_choice(f"Answer: A{piece * 4000}", CHOICES)
    assert time.process_time() - start < 3


def test_an_option_that_sounds_like_a_correction_is_none():
    assert extract_choice("Answer: B. No, A is larger.", ["Yes", "No, A is larger"]) == "B"


def test_twelve_options_and_the_pronoun_i():
    options = [f"option number {index}" for index in range(12)]
    assert [extract_choice(text, options) for text in ("Answer: L", "Answer: I", "Answer: I think so")] == [
        "L",
        "I",
        None,
    ]


def test_the_last_label_wins_and_words_alone_never_do():
    generator = random.Random(0)
    words = ["A", "B", "the", "option", "a", "(C)", "so", "D.", "green", "is", "\n", "I", "maybe"]
    for _ in range(500):
        noise, letter = " ".join(generator.choices(words, k=12)), generator.choice("ABCDE")
        assert extract_choice(f"Look: {noise}", CHOICES) is None
        assert extract_choice(f"Answer: A. {noise}\nAnswer: {letter}", CHOICES) == letter


@pytest.mark.parametrize(("name", "accuracy"), [("gd_vcr", 87.92), ("geoqa", 64.85)])
def test_released_replies_give_the_published_accuracy(shared_data, name, accuracy):
    folder = shared_data / "released-predictions" / name
    questions = json.loads(gzip.decompress((folder / "questions.json.gz").read_bytes()))
    replies = map(json.loads, gzip.decompress((folder / "predictions.jsonl.gz").read_bytes()).splitlines())
    right = [
        extract_choice(reply["response"], question["choice"]) == "ABCD"[question["answer"]]
        for question, reply in zip(questions, replies, strict=True)
    ]
    assert 100 * sum(right) / len(right) == pytest.approx(accuracy, abs=0.005)


@pytest.mark.parametrize(
    ("text", "reasoned", "answer"),
    [
        ("It has whiskers.\nAnswer: a cat", True, "a cat"),
        ("Two and two. So the answer is **4**", True, "4"),
        (r"So $\boxed{\frac{1}{2}}$.", True, r"\frac{1}{2}"),
        ("A cat.", True, "A cat."),
        ("It has whiskers. It purrs.", True, None),
        ("Answer: a cat", False, "a cat"),
        ("The sign says answer: yes. It is red.", False, "The sign says answer: yes. It is red."),
        ("The answer is 3.", False, "3."),
        (r"**Final answer:** \boxed{3}", False, "3"),
        ("Look. I don't think the answer is 3.", True, None),
        ("<think>The answer is 3", False, None),
        ("", False, None),
        (r"So \boxed{\frac{\sqrt{5}}{4}}.", True, r"\frac{\sqrt{5}}{4}"),
        (r"So \boxed{\{1, 2\}}", True, r"\{1, 2\}"),
        (r"\boxed{2}. No. Final answer: 3", True, "3"),
        (r"\boxed{2}. Wait, the answer is 3", True, "3"),
        (r"\boxed{2}. This answer is right.", True, "2"),
        (r"So \boxed{3}. I put it in \boxed{}.", True, "3"),
        (r"\boxed{2} or \boxed{3}", True, "2 or 3"),
        (r"\boxed{3}, \boxed{3}", True, "3"),
        ("<answer>3</answer> Hope this helps.", False, "3"),
        ("<answer>The answer is cat</answer>", False, "cat"),
        ("Answer: 3\nExplanation: one and two.", True, "3"),
        ("I count them. The answer is 3", False, "3"),
        ("所以答案是3。", True, "3。"),
    ],
)
def test_extract_answer(text, reasoned, answer):
    assert extract_answer(text, reasoned=reasoned) == answer
