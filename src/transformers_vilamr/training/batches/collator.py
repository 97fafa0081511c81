"""Records to a batch."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ...chat.encoder import IGNORED, ChatEncoder, EncodedChat, MediaSpan, Prepare
from ...chat.media_inputs import PreparedMedium
from ...chat.messages import Message, to_training_messages
from ...chat.prompts import Prompts
from ...data.record import POOLS, Record
from ...errors import InputError
from ...media import Medium
from ...runtime.families import LayerKind
from .feature_cache import FeatureCache
from .frozen_towers import BatchImage
from .packed_attention import PackedAttention
from .packing import pack


@dataclasses.dataclass(kw_only=True)
class RecordCollator:
    """
    Besides the model's inputs, a batch holds these, which the trainer takes out:

    - `images`: a `BatchImage` for each image whose placeholders are in `input_ids`;
    - `label_places`: where in the flattened batch each of `shift_labels` is predicted;
    - `label_rows`, `label_pools`: the row of each of them, and its pool as an index into POOLS or one past its end.
    """

    encoder: ChatEncoder
    prompts: Prompts
    plain_captions: bool = False
    layer_kinds: list[LayerKind] | None = None  # If they are given, the batch is packed.
    has_shared_layers: bool = False  # In a pack, they and the output have only the tokens that predict a label.
    cache: FeatureCache | None = None
    fingerprint: str = ""

    def __call__(self, records: list[Record]) -> dict[str, Any]:
        images: dict[str, BatchImage] = {}
        prepared: dict[str, PreparedMedium] = {}

        def prepare(image: Medium) -> PreparedMedium:
            if image.digest not in prepared:
                key, media = f"{self.fingerprint}-{image.digest}", self.encoder.media
                features = self.cache.get(key) if self.cache else None
                prepared[image.digest] = media.layout(image) if features else media.prepare(image)
                images[image.digest] = BatchImage(key, features, None if features else prepared[image.digest].tensors)
            return prepared[image.digest]

        of_records = [list(self.encode(self.messages(record), prepare)) for record in records]
        chats = [chat for its_chats in of_records for chat in its_chats]
        batch, places, shown = self._packed(chats, self.layer_kinds) if self.layer_kinds else self._padded(chats)
        labels = torch.tensor([label for chat in chats for label in chat.labels[1:]])
        pools = torch.tensor([[*POOLS, None].index(record["pool"]) for record in records])
        lengths = torch.tensor([sum(len(chat.ids) - 1 for chat in its_chats) for its_chats in of_records])
        is_labelled = labels != IGNORED
        batch["images"] = [images[span.medium.digest] for span in shown]
        batch["shift_labels"] = labels[is_labelled].unsqueeze(0)
        batch["label_places"] = torch.cat([chat_places[:-1] for chat_places in places])[is_labelled]
        if self.packs and self.has_shared_layers:
            batch["attend"].needed, batch["label_places"] = batch["label_places"].unique(return_inverse=True)
        batch["label_rows"] = torch.repeat_interleave(lengths)[is_labelled]
        batch["label_pools"] = pools[batch["label_rows"]]
        batch.setdefault("labels", batch["shift_labels"])  # `Trainer` counts tokens only in a batch that has this key.
        return batch

    @property
    def packs(self) -> bool:
        return self.layer_kinds is not None

    def messages(self, record: Record) -> list[Message]:
        if record["audios"]:
            raise InputError("it has audio, and the trainer takes only images and text.")
        messages = to_training_messages(record, self.prompts)
        if self.plain_captions and (not record["images"] or sum(message["trained"] for message in messages) > 1):
            raise InputError("`plain_captions` needs an image and a single reply in each row.")
        return messages

    def encode(self, messages: list[Message], prepare: Prepare) -> Iterator[EncodedChat]:
        return (self.encoder.plain_caption if self.plain_captions else self.encoder.labelled)(messages, prepare)

    def _packed(
        self, chats: list[EncodedChat], kinds: list[LayerKind]
    ) -> tuple[dict[str, Any], list[torch.Tensor], list[MediaSpan]]:
        """The model's inputs, where each chat's tokens are in them, and the images that they hold."""
        encoder, is_recurrent = self.encoder, any(kind.recurrent_module for kind in kinds)
        # Each branch point costs a recurrent layer another call, so chats part only where a turn or an image ends.
        packed = pack(chats, [encoder.boundaries(chat) for chat in chats] if is_recurrent else None)
        is_bidirectional = any(kind.is_bidirectional_in_images for kind in kinds)
        reach = packed.fill([encoder.reach(chat) for chat in chats]) if is_bidirectional else None
        batch: dict[str, Any] = {
            "input_ids": packed.fill([torch.tensor([chat.ids]) for chat in chats]),
            "position_ids": packed.fill([self.encoder.position_ids(chat) for chat in chats]).unsqueeze(1).squeeze(0),
            "attend": PackedAttention(packed, kinds, reach),
            "use_cache": False,
        }
        return batch, packed.places, packed.media

    def _padded(self, chats: list[EncodedChat]) -> tuple[dict[str, Any], list[torch.Tensor], list[MediaSpan]]:
        batch = self.encoder.padded(chats, "right")
        batch["labels"] = pad_sequence([torch.tensor(chat.labels) for chat in chats], True, IGNORED)
        if self.encoder.family:  # Any other model numbers the tokens itself.
            positions = pad_sequence([self.encoder.position_ids(chat).T for chat in chats])  # (tokens, chats, axes)
            batch["position_ids"] = positions.permute(2, 1, 0).squeeze(0)
        places = [torch.arange(len(chat.ids)) + row * batch["labels"].shape[1] for row, chat in enumerate(chats)]
        return batch, places, [span for chat in chats for span in chat.media]
