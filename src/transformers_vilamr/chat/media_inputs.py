"""One image or clip at a time through any processor, so that its result can be reused."""

import dataclasses
from collections.abc import Sequence

from PIL import Image
from transformers import ProcessorMixin

from ..errors import InputError
from ..media import Medium, load_audio, load_image
from ..runtime.devices import Tensors
from ..runtime.families import GRID

# What a processor returns for each token, beside the ids and the mask.
_TOKEN_TYPE_KEYS = ("mm_token_type_ids", "token_type_ids")
# Gemma 3's and InternVL's processors overrule some settings of their image processors, unless a call names them. So
# the ones that the user chose are also saved under this attribute of the image processor, and go with every call.
CALL_OPTIONS = "vilamr_call_options"
# A long-lived engine would otherwise keep one for every size and every clip that it has ever seen.
_MOST_LAYOUTS = 50_000


@dataclasses.dataclass(frozen=True)
class PreparedMedium:
    """What a placeholder expands to, and the model's inputs for it."""

    ids: list[int]
    # The text before and after `ids`, as Gemma 3's line breaks. It may merge with the chat's own into one token.
    margins: tuple[str, str]
    num_tokens: int  # With the margins.
    tensors: Tensors
    token_type_keys: tuple[str, ...]


class MediaProcessor:
    def __init__(self, processor: ProcessorMixin) -> None:
        self.processor = processor
        self._special_ids = {id for id, token in processor.tokenizer.added_tokens_decoder.items() if token.special}
        self._layouts: dict[object, PreparedMedium] = {}

    def placeholder(self, kind: str) -> str:
        token = getattr(self.processor, f"{kind}_token", None)
        if token is None:
            raise InputError(f"it has {kind}, which {type(self.processor).__name__} cannot take.")
        return str(token)

    def processor_arguments(self, rows: Sequence[Sequence[Medium]]) -> dict[str, object]:
        """The decoded media of a batch, as the processor takes them."""
        images = [[load_image(medium.read()) for medium in row if medium.kind == "image"] for row in rows]
        audio = [self._decode_audio(medium) for row in rows for medium in row if medium.kind == "audio"]
        arguments: dict[str, object] = {"images": images} if any(images) else {}
        if arguments:
            arguments |= getattr(self.processor.image_processor, CALL_OPTIONS, {})
        if audio:
            arguments |= {"audio": audio, "sampling_rate": self.processor.feature_extractor.sampling_rate}
        return arguments

    def prepare(self, medium: Medium) -> PreparedMedium:
        text = [self.placeholder(medium.kind)]
        media = self.processor_arguments([[medium]])
        inputs = self.processor(text=text, **media, add_special_tokens=False, return_tensors="pt")
        return self._prepared(medium, inputs.pop("input_ids")[0].tolist(), dict(inputs))

    def layout(self, medium: Medium) -> PreparedMedium:
        """What `prepare` gives, without the pixels. For an image it follows from the size alone."""
        key = medium.size if medium.kind == "image" else medium.digest
        if key not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            is_image = medium.kind == "image"
            self._layouts[key] = (
                self._image_layout(medium) if is_image else dataclasses.replace(self.prepare(medium), tensors={})
            )
        return self._layouts[key]

    def _image_layout(self, medium: Medium) -> PreparedMedium:
        if not hasattr(self.processor, "get_image_text"):
            blank = self.prepare(dataclasses.replace(medium, source=Image.new("RGB", medium.size[::-1])))
            return dataclasses.replace(blank, tensors={GRID: blank.tensors[GRID]} if GRID in blank.tensors else {})
        # A ViLaMR's processor needs no pixels for this, and images of many sizes expand to the same few texts.
        if (text := self.processor.get_image_text(*medium.size)) not in self._layouts:
            ids = self.processor.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            self._layouts[text] = self._prepared(medium, ids, {})
        return self._layouts[text]

    def _prepared(self, medium: Medium, ids: list[int], tensors: Tensors) -> PreparedMedium:
        tokenizer = self.processor.tokenizer
        fixed = self._special_ids | {tokenizer.convert_tokens_to_ids(self.placeholder(medium.kind))}
        places = [place for place, token in enumerate(ids) if token in fixed]
        start, end = places[0], places[-1] + 1
        margins = tokenizer.decode(ids[:start]), tokenizer.decode(ids[end:])
        token_type_keys = tuple(key for key in _TOKEN_TYPE_KEYS if key in tensors)
        tensors = {key: value for key, value in tensors.items() if key not in ("attention_mask", *token_type_keys)}
        return PreparedMedium(ids[start:end], margins, len(ids), tensors, token_type_keys)

    def _decode_audio(self, medium: Medium) -> object:
        extractor = self.processor.feature_extractor
        samples = load_audio(medium.read(), extractor.sampling_rate)
        if len(samples) > getattr(extractor, "n_samples", len(samples)):  # The extractor would cut it silently.
            seconds, limit = (count / extractor.sampling_rate for count in (len(samples), extractor.n_samples))
            raise InputError(f"its audio lasts {seconds:.1f} s, but the model hears only {limit:.0f} s. Split it.")
        return samples
