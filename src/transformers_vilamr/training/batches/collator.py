"""Records to a batch."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ... import media
from ...chat.media_inputs import MediaProcessor, PreparedMedium, Tensors, concatenate
from ...chat.messages import media_parts
from ...data.record import POOLS, Record
from ...runtime.positions import as_position_ids
from .feature_cache import FeatureCache
from .frozen_towers import BatchImage
from .labels import IGNORED, LabelledRow, Labeller
from .packing import pack

# Numbers one row's tokens, given their ids and its images' grids.
Positions = Callable[[list[int], Tensors], torch.Tensor]


@dataclasses.dataclass
class _Row:
    tokens: LabelledRow
    images: list[BatchImage]
    layouts: list[PreparedMedium]
    pool: int  # An index into POOLS, or one past its end.

    def numbered_by(self, positions: Positions) -> torch.Tensor:
        return positions(self.tokens.ids, concatenate([layout.grid for layout in self.layouts]))


@dataclasses.dataclass(kw_only=True)
class RecordCollator:
    """
    Besides the model's inputs, a batch holds these, which the trainer takes out:

    - `images`: a `BatchImage` for each image whose placeholders are in `input_ids`;
    - `label_places`: where in the flattened batch each of `shift_labels` is predicted;
    - `label_pools`: the pool of each of them.
    """

    labeller: Labeller
    images: MediaProcessor
    positions: Positions | None  # None for a model that is left to number its tokens, which rules out packing.
    packs: bool
    cache: FeatureCache | None = None
    fingerprint: str = ""

    def __call__(self, records: list[Record]) -> dict[str, Any]:
        images: dict[str, tuple[BatchImage, PreparedMedium]] = {}
        rows = [self._prepare(record, images) for record in records]
        batch, places = self._packed(rows, self.positions) if self.packs and self.positions else self._padded(rows)
        labels = [torch.tensor(row.tokens.labels[1:]) for row in rows]
        is_labelled = torch.cat(labels) != IGNORED
        pools = torch.cat([torch.full_like(its_labels, row.pool) for row, its_labels in zip(rows, labels, strict=True)])
        batch["shift_labels"] = torch.cat(labels)[is_labelled].unsqueeze(0)
        batch["label_places"] = torch.cat([row_places[:-1] for row_places in places])[is_labelled]
        batch["label_pools"] = pools[is_labelled]
        batch.setdefault("labels", batch["shift_labels"])  # `Trainer` counts tokens only in a batch that has this key.
        return batch

    def _prepare(self, record: Record, known: dict[str, tuple[BatchImage, PreparedMedium]]) -> _Row:
        messages = self.labeller.messages(record)
        images, layouts = [], []
        for part in media_parts(messages):
            key = f"{self.fingerprint}-{media.content_key(part['image'])}"
            if key not in known and self.cache and (features := self.cache.get(key)):
                known[key] = BatchImage(key, features), self.images.image_layout(media.check_image(part["image"]))
            elif key not in known:
                prepared = self.images.prepare(part)
                known[key] = BatchImage(key, pixels=prepared.tensors), prepared
            images.append(known[key][0])
            layouts.append(known[key][1])
        tokens = self.labeller.label(messages, [layout.text for layout in layouts])
        return _Row(tokens, images, layouts, POOLS.index(record["pool"]) if record["pool"] else len(POOLS))

    def _packed(self, rows: list[_Row], positions: Positions) -> tuple[dict[str, Any], list[torch.Tensor]]:
        packed = pack([row.tokens.ids for row in rows], [self._share_key(row) for row in rows])
        batch = {
            "input_ids": packed.fill([torch.tensor([row.tokens.ids]) for row in rows]),
            "position_ids": as_position_ids(packed.fill([row.numbered_by(positions) for row in rows])),
            "attend": packed.attention,
            "images": [image for index in packed.first_rows for image in rows[index].images],
        }
        return batch, packed.places

    def _padded(self, rows: list[_Row]) -> tuple[dict[str, Any], list[torch.Tensor]]:
        def pad(values: list[torch.Tensor], padding_value: int) -> torch.Tensor:
            return pad_sequence(values, batch_first=True, padding_value=padding_value)

        ids = [torch.tensor(row.tokens.ids) for row in rows]
        batch: dict[str, Any] = {
            "input_ids": pad(ids, self.labeller.chat.stop_token_id),
            "attention_mask": pad([torch.ones_like(row_ids) for row_ids in ids], 0),
            "labels": pad([torch.tensor(row.tokens.labels) for row in rows], IGNORED),
            "images": [image for row in rows for image in row.images],
        }
        if self.positions:
            positions = pad([row.numbered_by(self.positions).T for row in rows], 0)  # (rows, tokens, 1 or 3 axes)
            batch["position_ids"] = positions.permute(2, 0, 1).squeeze(0)
        else:
            for key in {key for row in rows for layout in row.layouts for key in layout.token_type_keys}:
                batch[key] = torch.tensor(self.images.processor.create_mm_token_type_ids(batch["input_ids"]))
        width = batch["input_ids"].shape[1]
        return batch, [torch.arange(len(row_ids)) + index * width for index, row_ids in enumerate(ids)]

    def _share_key(self, row: _Row) -> Hashable:
        """Equal for rows that are the same up to the end of their last image."""
        if not row.images:
            return None
        ids = row.tokens.ids
        end = len(ids) - ids[::-1].index(self.labeller.chat.tokenizer.convert_tokens_to_ids(self.labeller.image_token))
        return *(image.key for image in row.images), *ids[:end]
