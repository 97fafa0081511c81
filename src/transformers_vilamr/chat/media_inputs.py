"""One image or clip at a time through any processor, so that its result can be reused."""

import dataclasses
from collections.abc import Sequence

import torch
from PIL import Image
from torch.nn import functional as F
from transformers import ProcessorMixin

from .. import media
from ..errors import InputError
from ..runtime.devices import Tensors
from .messages import Part

# What a processor returns for each token, beside the ids and the mask.
TOKEN_TYPE_KEYS = ("mm_token_type_ids", "token_type_ids")


@dataclasses.dataclass(frozen=True)
class PreparedMedium:
    text: str  # What its placeholder expands to.
    num_tokens: int
    tensors: Tensors
    token_type_keys: tuple[str, ...] = ()

    @property
    def grid(self) -> Tensors:
        """What a model needs of it to number the tokens' positions."""
        return {key: value for key, value in self.tensors.items() if key == "image_grid_thw"}


class MediaProcessor:
    """Decodes the media in a chat's parts, and runs a processor on them."""

    def __init__(self, processor: ProcessorMixin) -> None:
        self.processor = processor
        self._layouts: dict[tuple[int, int], PreparedMedium] = {}
        self._text_layouts: dict[str, PreparedMedium] = {}  # Images of many sizes expand to the same few texts.

    def placeholder(self, kind: str) -> str:
        token = getattr(self.processor, f"{kind}_token", None)
        if token is None:
            raise InputError(f"it has {kind}, which {type(self.processor).__name__} cannot take.")
        return str(token)

    def decode(self, part: Part) -> object:
        if part["type"] == "image":
            return media.load_image(part["image"])
        extractor = self.processor._audio_processor
        samples = media.load_audio(part["audio"], extractor.sampling_rate)
        if len(samples) > getattr(extractor, "n_samples", len(samples)):  # The extractor would cut it silently.
            seconds, limit = (count / extractor.sampling_rate for count in (len(samples), extractor.n_samples))
            raise InputError(f"its audio lasts {seconds:.1f} s, but the model hears only {limit:.0f} s. Split it.")
        return samples

    def processor_arguments(self, rows: Sequence[Sequence[Part]]) -> dict[str, object]:
        """The decoded media of a batch, as the processor takes them."""
        images = [[self.decode(part) for part in row if part["type"] == "image"] for row in rows]
        audio = [self.decode(part) for row in rows for part in row if part["type"] == "audio"]
        arguments: dict[str, object] = {"images": images} if any(images) else {}
        if audio:
            arguments |= {"audio": audio, "sampling_rate": self.processor._audio_processor.sampling_rate}
        return arguments

    def prepare(self, part: Part) -> PreparedMedium:
        text = [self.placeholder(part["type"])]
        inputs = self.processor(
            text=text, **self.processor_arguments([[part]]), add_special_tokens=False, return_tensors="pt"
        )
        [ids] = inputs.pop("input_ids").tolist()
        inputs.pop("attention_mask", None)
        token_type_keys = tuple(key for key in TOKEN_TYPE_KEYS if inputs.pop(key, None) is not None)
        return PreparedMedium(self.processor.tokenizer.decode(ids), len(ids), dict(inputs), token_type_keys)

    def image_layout(self, size: tuple[int, int]) -> PreparedMedium:
        """What `prepare` gives for any image of this (height, width), without the pixels."""
        if size not in self._layouts:
            if hasattr(self.processor, "get_image_text"):
                self._layouts[size] = self._layout_of_text(self.processor.get_image_text(*size))
            else:
                blank = self.prepare({"type": "image", "image": Image.new("RGB", size[::-1])})
                self._layouts[size] = dataclasses.replace(blank, tensors=blank.grid)
        return self._layouts[size]

    def _layout_of_text(self, text: str) -> PreparedMedium:
        if text not in self._text_layouts:
            self._text_layouts[text] = PreparedMedium(text, len(self.processor.tokenizer.tokenize(text)), {})
        return self._text_layouts[text]


def concatenate(tensors: Sequence[Tensors]) -> Tensors:
    """Join several media's tensors. Zeros fill in where one has fewer tiles or frames, as processors do."""
    joined = {}
    for key in dict.fromkeys(key for medium in tensors for key in medium):
        values = [medium[key] for medium in tensors if key in medium]
        shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
        joined[key] = torch.cat([_pad_to(value, shape) for value in values])
    return joined


def _pad_to(value: torch.Tensor, trailing_shape: list[int]) -> torch.Tensor:
    missing = [size - present for size, present in zip(trailing_shape, value.shape[1:], strict=True)]
    return F.pad(value, [amount for size in reversed(missing) for amount in (0, size)]) if any(missing) else value
