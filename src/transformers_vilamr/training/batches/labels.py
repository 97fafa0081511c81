"""A record as token ids, with labels on the replies and their stop tokens and on nothing else."""

import dataclasses
from collections.abc import Sequence

from transformers import ProcessorMixin

from ...chat.encoder import ChatTokenizer, common_prefix_length
from ...chat.media_inputs import MediaProcessor
from ...chat.messages import Message, media_parts, to_training_messages
from ...chat.prompts import Prompts
from ...data.record import Record
from ...errors import InputError

IGNORED = -100
# A generation prompt may end in a few tokens that a finished turn lacks, such as an empty thinking block.
_LONGEST_PROMPT_ENDING = 8


@dataclasses.dataclass
class LabelledRow:
    ids: list[int]
    labels: list[int]


class Labeller:
    def __init__(self, processor: ProcessorMixin, prompts: Prompts, plain_captions: bool = False) -> None:
        self.chat = ChatTokenizer(processor)
        self.image_token = MediaProcessor(processor).placeholder("image")
        self.prompts = prompts
        self.plain_captions = plain_captions

    def messages(self, record: Record) -> list[Message]:
        if record["audios"]:
            raise InputError("it has audio, and the trainer takes only images and text.")
        messages = to_training_messages(record, self.prompts)
        if self.plain_captions and (not record["images"] or sum(message["trained"] for message in messages) > 1):
            raise InputError("`plain_captions` needs an image and a single reply in each row.")
        return messages

    def label(self, messages: list[Message], image_texts: Sequence[str]) -> LabelledRow:
        """`image_texts` is what each image part expands to."""
        if self.plain_captions:
            return self._label_caption(messages, image_texts)

        def tokenize(turns: list[Message], add_generation_prompt: bool = False) -> list[int]:
            text = self.chat.render(turns, add_generation_prompt)
            text = text if add_generation_prompt or self.chat.closes_replies else text.rstrip()
            return self.chat.tokenize(self.chat.expand(text, self.image_token, image_texts[: len(media_parts(turns))]))

        ids, stop = tokenize(messages), self.chat.stop_token_id
        if not self.chat.closes_replies:
            ids.append(stop)
        labels = [IGNORED] * len(ids)
        for index in (index for index, message in enumerate(messages) if message["trained"]):
            # A reply starts where generation would start, and users' text cannot hold the stop token.
            prompt = tokenize(messages[:index], add_generation_prompt=True)
            start = common_prefix_length(prompt, ids)
            if len(prompt) - start > _LONGEST_PROMPT_ENDING or stop not in ids[start:]:
                raise InputError("the chat template rewrites earlier turns, so the replies in it cannot be found.")
            end = ids.index(stop, start) if self.chat.closes_replies else len(tokenize(messages[: index + 1]))
            labels[start : end + 1] = [*ids[start:end], stop]
        return LabelledRow(ids[: end + 1], labels[: end + 1])

    def _label_caption(self, messages: list[Message], image_texts: Sequence[str]) -> LabelledRow:
        tokenizer = self.chat.tokenizer
        prompt = tokenizer.encode("".join(image_texts), verbose=False)
        text = messages[-1]["content"][0]["text"]
        caption = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        caption.append(self.chat.stop_token_id)
        return LabelledRow([*prompt, *caption], [*[IGNORED] * len(prompt), *caption])
