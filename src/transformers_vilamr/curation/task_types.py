"""MMBench's task types, and the pool that each belongs to."""

from ..data.record import REASONING, UNDERSTANDING

_UNDERSTANDING_TYPES = {
    "attribute recognition": "the color, shape, texture or state of something",
    "celebrity recognition": "naming a well-known person, place or object",
    "action recognition": "what someone is doing",
    "attribute comparison": "which thing is larger, brighter, longer and so on",
    "object localization": "where things are, or how many",
    "spatial relationship": "how things lie relative to each other",
    "image scene": "the kind of place shown",
    "image quality": "sharpness, brightness or contrast",
    "image style": "photo, painting, sketch and so on",
    "image emotion": "the mood of the image",
    "image topic": "what the image is about",
    "OCR": "reading off text, a number or a table's entry",
}
_REASONING_TYPES = {
    "nature relation": "how living things or natural forces affect each other",
    "social relation": "how people relate, and what they intend",
    "physical relation": "how objects act on each other or fit together, geometry included",
    "identity reasoning": "someone's role or job, inferred from clues",
    "function reasoning": "what something is for",
    "physical property reasoning": "how a material or an object behaves",
    "future prediction": "what will happen next",
    "external knowledge": "needs facts, rules or calculation beyond what is shown",
}

MEANINGS = _UNDERSTANDING_TYPES | _REASONING_TYPES
POOL_OF_TYPE = dict.fromkeys(_UNDERSTANDING_TYPES, UNDERSTANDING) | dict.fromkeys(_REASONING_TYPES, REASONING)
