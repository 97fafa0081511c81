"""Synthetic examples that show the model what a reply looks like. Each kind of source has two for rewriting."""

from typing import Any

Example = dict[str, Any]

_UMBRELLAS: Example = {
    "question": "Why are the people holding umbrellas?",
    "choices": ["rain", "sun", "snow", "a parade"],
    "rationale": "For the sun. Ground is dry. Sharp shadows.",
    "answer": "B",
    "rewrite": "The ground is dry, so neither rain nor snow is falling. The people cast sharp shadows, which takes "
    "strong sunlight. So they hold the umbrellas for shade from the sun.",
}
_BAKERY: Example = {
    "question": "What kind of shop is this?",
    "choices": ["florist", "pharmacy", "bakery"],
    "rationale": "Explanation: it's a bakery because there are loaves on the shelves and an oven at the back.",
    "answer": "C",
    "rewrite": "The shelves are filled with loaves, and an oven stands at the back. A florist or a pharmacy would have "
    "neither. A shop that bakes and sells bread is a bakery.",
}
_WAITER: Example = {
    "question": "What will person1 [0.12, 0.08, 0.41, 0.95] do next?",
    "choices": ["He will sit down.", "He will take the order of person2 [0.55, 0.30, 0.88, 0.97]."],
    "rationale": "person1 has an apron and a notepad, and person2 just closed the menu.",
    "answer": "B",
    "rewrite": "person1 wears an apron and holds a notepad, so he is a waiter at work and unlikely to sit down. "
    "person2 has just closed the menu, which shows that she has chosen. So person1 will take her order.",
}
_STATION: Example = {
    "question": "Why is person2 [0.48, 0.15, 0.73, 0.90] running?",
    "choices": ["She is late for the train.", "She is exercising.", "She is afraid of person1."],
    "rationale": "Doors are closing and she is dragging suitcase1.",
    "answer": "A",
    "rewrite": "person2 is dragging suitcase1, so she is travelling and not exercising. The doors of the train are "
    "closing, which leaves her little time. So she runs because she is late for the train.",
}
_TRIANGLE: Example = {
    "question": "In triangle ABC, AB = AC and angle A is 40°. How large is angle B?",
    "choices": ["40°", "50°", "70°", "140°"],
    "rationale": "70°, (180-40)/2, isosceles.",
    "answer": "C",
    "rewrite": "Since AB = AC, the base angles B and C are equal. The angles of a triangle add up to 180°, so B and C "
    "together make 180° - 40° = 140°. Each is half of that, so angle B is 70°.",
}
_PRICES: Example = {
    "question": "How much do 3 pencils and 1 eraser cost, in dollars?",
    "choices": [],
    "rationale": "pencil 0.50, eraser 0.25. 1.50 + 0.25",
    "answer": "1.75",
    "rewrite": "The table lists a pencil at $0.50 and an eraser at $0.25. Three pencils cost 3 x $0.50 = $1.50. With "
    "the eraser, that makes $1.50 + $0.25 = $1.75.",
}

_BY_SOURCE = {
    **dict.fromkeys(["aokvqa", "gpt_vqa"], (_UMBRELLAS, _BAKERY)),
    "vcr": (_WAITER, _STATION),
    **dict.fromkeys(["geo170k", "scienceqa", "tabmwp"], (_PRICES, _TRIANGLE)),
}

FOR_VERIFY: tuple[Example, ...] = (
    _UMBRELLAS
    | {
        "description": "Three people with umbrellas cross a dry square. They cast sharp shadows.",
        "rationale": "The street is flooded, and one man has a red hat. So it is the sun.",
        "scores": "Faithfulness: 0.1\nRelevance: 0.3\nCompleteness: 0.2",
    },
    _BAKERY
    | {
        "description": "A small shop with shelves of bread, and an oven behind the counter.",
        "rationale": _BAKERY["rewrite"],
        "scores": "Faithfulness: 1.0\nRelevance: 0.9\nCompleteness: 0.9",
    },
)
FOR_GROUP: tuple[Example, ...] = (
    {"question": "What does the sign say?", "choices": ["Open", "Closed"], "task_type": "OCR"},
    {"question": "What is the jacket made of?", "choices": ["wool", "leather"], "task_type": "attribute recognition"},
    _WAITER | {"task_type": "future prediction"},
    _PRICES | {"task_type": "external knowledge"},
)


def for_rewrite(source: str | None) -> tuple[Example, Example]:
    return _BY_SOURCE.get(source or "", (_PRICES, _UMBRELLAS))
