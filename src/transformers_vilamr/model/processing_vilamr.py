"""Processor for ViLaMR."""

import os
from pathlib import Path
from typing import Any

from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.processing_utils import MultiModalData

from .errors import InputError
from .image_processing_vilamr import ViLaMRImageProcessor
from .model_card import describe_model, fill_in_card
from .remote_code import PROCESSOR_AUTO_MAP, InstalledCodeMixin, write_auto_module


class ViLaMRProcessor(InstalledCodeMixin, ProcessorMixin):
    r"""
    Wraps a `ViLaMRImageProcessor` and a tokenizer, and expands each image token to the length of its image.

    Args:
        image_seq_length (`int`, *optional*, defaults to 600):
            Tokens that one view takes: the model's `config.image_seq_length`.
        image_token (`str`, *optional*, defaults to `"<image>"`):
            The placeholder for an image. It must be one token of the tokenizer.
        view_format (`str`, *optional*, defaults to `"{tokens}"`):
            The text around the placeholders of an image's whole view.
        tile_format (`str`, *optional*, defaults to `"{tokens}"`):
            The text around the placeholders of a tile. It may use `{row}` and `{column}`, which count from 1.
    """

    def __init__(
        self,
        image_processor: ViLaMRImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
        image_seq_length: int = 600,
        image_token: str = "<image>",
        view_format: str = "{tokens}",
        tile_format: str = "{tokens}",
        **kwargs: Any,
    ) -> None:
        if image_token not in tokenizer.get_added_vocab():
            raise InputError(f"The tokenizer lacks the image token '{image_token}'. Add it as a special token.")
        self.image_seq_length = image_seq_length
        self.image_token = image_token
        self.image_token_id = tokenizer.convert_tokens_to_ids(image_token)
        self.view_format = view_format
        self.tile_format = tile_format
        self.auto_map = dict(PROCESSOR_AUTO_MAP)
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(self, images: Any = None, text: str | list[str] | None = None, **kwargs: Any) -> BatchFeature:
        if isinstance(images, list | tuple) and all(isinstance(row, list | tuple) and not row for row in images):
            images = None
        # A rendered chat starts with its BOS, and a second one would change the prompt.
        texts, bos_token = [text] if isinstance(text, str) else text, self.tokenizer.bos_token
        has_bos = texts and bos_token and all(sample.startswith(bos_token) for sample in texts)
        if has_bos and "add_special_tokens" not in kwargs.get("text_kwargs", {}):
            kwargs.setdefault("add_special_tokens", False)
        return super().__call__(images=images, text=text, **kwargs)

    def validate_inputs(self, images: Any = None, text: list[str] | None = None, **kwargs: Any) -> None:
        super().validate_inputs(images=images, text=text, **kwargs)
        if text and isinstance(images, list) and all(isinstance(row, list) for row in images):
            # Equal totals are not enough: one row would get another's image.
            placeholders, given = [sample.count(self.image_token) for sample in text], [len(row) for row in images]
            if len(given) == len(placeholders) and placeholders != given:
                raise InputError(f"The prompts have {placeholders} {self.image_token} tokens, but {given} images.")

    def replace_image_token(self, image_inputs: dict[str, Any], image_idx: int, **kwargs: Any) -> str:
        rows, columns = map(int, image_inputs["tile_grids"][image_idx])
        return self._format_image(rows, columns)

    def get_image_text(self, height: int, width: int) -> str:
        """What the image token expands to for an image of this size."""
        return self._format_image(*self.image_processor.get_tile_grid(height, width))

    def _format_image(self, rows: int, columns: int) -> str:
        tokens = self.image_token * self.image_seq_length
        tile_lines = [
            "".join(self.tile_format.format(tokens=tokens, row=row + 1, column=column + 1) for column in range(columns))
            for row in range(rows)
        ]
        view = self.view_format.format(tokens=tokens)
        return "\n".join([*tile_lines, "", view]) if rows else view

    def _get_num_multimodal_tokens(self, image_sizes: list[list[int]] | None = None, **kwargs: Any) -> MultiModalData:
        grids = [self.image_processor.get_tile_grid(*size, kwargs.get("max_tiles")) for size in image_sizes or []]
        return MultiModalData(
            num_image_tokens=[len(self.tokenizer.tokenize(self._format_image(*grid))) for grid in grids],
            num_image_patches=[rows * columns + 1 for rows, columns in grids],
        )

    @property
    def unused_input_names(self) -> list[str]:
        return ["tile_grids", "token_type_ids"]

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
    ) -> Any:
        """PEFT pushes an adapter with a blank card, which the push of its processor fills in."""
        if "README.md" not in files_timestamps and Path(working_dir, "README.md").exists():  # The repository's.
            fill_in_card(working_dir, repo_id, describe_model(None, repo_id))
        return super()._upload_modified_files(working_dir, repo_id, files_timestamps, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        write_auto_module(save_directory)
        return super().save_pretrained(os.fspath(save_directory), push_to_hub=push_to_hub, **kwargs)
