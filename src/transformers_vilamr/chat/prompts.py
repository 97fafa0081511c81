"""The wording that a model is asked in, and how a model remembers it."""

import dataclasses
from typing import Literal, Self, get_args

lazy from transformers import ProcessorMixin

from ..errors import InputError

Strategy = Literal["direct", "cot", "cod", "cod+cot", "auto"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)

# Every processor saves its tokenizer's settings, so these travel with adapters and with other VLMs too.
_TOKENIZER_KEY = "vilamr_prompts"
_THINKING_KEY = "vilamr_thinking"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompts:
    """
    The text that surrounds a record's own.

    Args:
        strategy: What `generate` does unless it is told otherwise.
        describe_image: The first turn of Chain-of-Description, for images.
        describe_audio: The same for audio.
        direct_choice: Closes a question with choices that is answered at once.
        direct_open: Closes an open question that is answered at once.
        described_open: Takes its place after a description, which a small model would otherwise say again.
        reason_choice: Closes a question with choices that is reasoned about.
        reason_open: Closes an open question that is reasoned about.
        answer_prefix: Stands between the rationale and the answer in a training reply.
        answer_in_words: Whether a rationale ends in the option's text, not its letter. Small models often reason to the
            right option and then give the wrong letter.
    """

    strategy: Strategy = "cod"
    describe_image: str = "Describe the image in detail: the objects, the scene, the colors and where things are."
    describe_audio: str = (
        "Describe the audio in detail: what is said, the background sounds and anything else you hear."
    )
    direct_choice: str = "Answer with the letter."
    direct_open: str = ""
    described_open: str = "Answer in one sentence."
    reason_choice: str = "Reason step by step, then end with 'Answer:' and the right option."
    reason_open: str = "Reason step by step, then end with 'Answer:' and a short answer."
    answer_prefix: str = "\nAnswer: "
    answer_in_words: bool = True

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise InputError(f"'{self.strategy}' is not a strategy. Choose one of: {', '.join(STRATEGIES)}.")

    @classmethod
    def from_processor(cls, processor: ProcessorMixin | None) -> Self:
        """The prompts that the model was tuned with, or the defaults."""
        tokenizer = getattr(processor, "tokenizer", None)
        return cls(**tokenizer.init_kwargs.get(_TOKENIZER_KEY, {})) if tokenizer is not None else cls()

    @staticmethod
    def are_stored_in(processor: ProcessorMixin | None) -> bool:
        """Whether the model has prompts of its own, as a tuned or a converted one does."""
        return _TOKENIZER_KEY in getattr(getattr(processor, "tokenizer", None), "init_kwargs", {})

    def store_in(self, processor: ProcessorMixin) -> None:
        """Make these the processor's prompts. `save_pretrained` keeps them."""
        store_thinking(processor, choose_thinking(processor, None))
        processor.tokenizer.init_kwargs[_TOKENIZER_KEY] = dataclasses.asdict(self)


def choose_thinking(processor: ProcessorMixin, asked: bool | None) -> bool | None:
    """As asked, or as the model was tuned, or else off. A tuned model that does not say keeps its template's way."""
    settings = getattr(getattr(processor, "tokenizer", None), "init_kwargs", {})
    return settings.get(_THINKING_KEY, None if _TOKENIZER_KEY in settings else False) if asked is None else asked


def store_thinking(processor: ProcessorMixin, thinking: bool | None) -> None:
    processor.tokenizer.init_kwargs[_THINKING_KEY] = thinking
