"""What a curation run is asked to do."""

import dataclasses
from typing import Literal, get_args

from ..errors import InputError
from .prompts import CurationPrompts

Step = Literal["describe", "rewrite", "verify", "group"]
STEPS: tuple[Step, ...] = get_args(Step)


@dataclasses.dataclass(kw_only=True)
class Settings:
    """See `curate` for the fields."""

    steps: tuple[Step, ...]
    threshold: float
    verify_with_image: bool
    keep_descriptions: bool
    licence: str | None
    prompts: CurationPrompts
    max_new_tokens: int
    temperature: float
    thinking: bool | None
    batch_size: int | None

    def __post_init__(self) -> None:
        if unknown := [step for step in self.steps if step not in STEPS]:
            raise InputError(f"'{unknown[0]}' is not a step. Choose from: {', '.join(STEPS)}.")
        self.steps = tuple(step for step in STEPS if step in self.steps)
        if not 0 <= self.threshold <= 1:
            raise InputError(f"Scores run from 0 to 1, so `threshold` cannot be {self.threshold}.")
        if self.max_new_tokens < 1 or (self.batch_size is not None and self.batch_size < 1):
            raise InputError("`max_new_tokens` and `batch_size` must be at least 1.")
        if not self.temperature >= 0:
            raise InputError(f"`temperature` cannot be {self.temperature}. Give 0 or more.")

    @property
    def steps_with_media(self) -> set[Step]:
        """The steps whose calls show the model the images or clips."""
        return {step for step in self.steps if step == "describe" or (step == "verify" and self.verify_with_image)}
