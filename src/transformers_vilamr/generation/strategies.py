"""The strategies, as requests that lead to other requests."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import xxhash

from ..chat.answers import read_answer
from ..chat.json_answers import extract_object
from ..chat.messages import Message, description_request, json_request, to_messages
from ..chat.prompts import Prompts, Strategy
from ..data.checking import CheckedRecords
from ..data.record import Record, has_media, has_question, record_media
from ..errors import InputError, RowError, row_name
from .requests import Backend, Completion, FinishReason, Request
from .structure import Schema

Stage = Literal["description", "reply"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reply:
    """
    The outcome for one example.

    Attributes:
        id: The example's.
        strategy: The path that was taken. Under `auto`, or with nothing to describe, it is not the one asked for.
        description: What Chain-of-Description saw before the question. None without it.
        thoughts: What a thinking model thought before it replied to the question. With a schema, the reasoning too.
        text: The whole reply to the question, without the thoughts.
        answer: The final answer without the reasoning; the letter if there are choices. None if it cannot be read.
        choice: The chosen letter. None for an open question, or if the reply names no option.
        new_tokens: Tokens generated for the question, with those of a first try under `auto`.
        description_tokens: Tokens generated for the description, which examples with the same media share.
        image_tokens: The tokens that the example's images take. None from an endpoint.
        finish_reason: `"stop"`, or `"length"` if the reply was cut off.
        description_finish_reason: The same for a generated description.
        confidence: Under `auto`, the probability of the direct answer.
    """

    id: str
    strategy: Strategy
    description: str | None
    thoughts: str | None = None
    text: str
    answer: str | None
    choice: str | None
    new_tokens: int
    description_tokens: int
    image_tokens: int | None = None
    finish_reason: FinishReason
    description_finish_reason: FinishReason | None
    confidence: float | None


@dataclasses.dataclass(kw_only=True)
class Planner:
    """Makes records into requests, and their completions into replies."""

    records: CheckedRecords
    prompts: Prompts
    max_new_tokens: int
    max_description_tokens: int
    confidence_threshold: float
    seed: int
    on_reply: Callable[[int, Reply], None]
    schema: Schema | None = None
    on_text: Callable[[Stage, str], None] | None = None
    on_error: Callable[[int, Exception], None] | None = None

    def __post_init__(self) -> None:
        strategy = self.prompts.strategy
        self._describes = strategy in ("cod", "cod+cot", "auto")
        self._reasons = strategy in ("cot", "cod+cot", "auto")
        self._first_tries: dict[int, tuple[Completion, float]] = {}
        self._image_tokens: dict[int, int | None] = {}
        self._repeats: dict[int, int] = {}  # How many earlier rows have this row's id, where any do.

    def check(self, backend: Backend) -> list[list[int]]:
        """Refuse a bad row before any work. Returns the rows in groups that can share their media's prefill."""
        groups: dict[object, list[int]] = {}
        uses: collections.Counter[str] = collections.Counter()
        for index, record in enumerate(self.records):
            if repeats := uses[record["id"]]:
                self._repeats[index] = repeats
            uses[record["id"]] += 1
            try:
                for error in self.records.media_errors(index):
                    raise error
                if not has_question(record):
                    raise InputError("it has no `question`.")
                if self.schema and record["choices"]:
                    raise InputError("it has `choices`, whose answer is a letter. Remove them or `response_format`.")
                description = (record["description"] or "") if self._describes and has_media(record) else None
                messages = to_messages(record, self.prompts, reason=self._reasons, description=description)
                reserved_tokens = self.max_description_tokens if description == "" else 0
                self._image_tokens[index] = backend.check(messages, reserved_tokens)
                groups.setdefault(media_identity(record, self._describes) or index, []).append(index)
            except InputError as reason:
                refusal = RowError(row_name(index, record["id"]), reason)
                if self.on_error is None:
                    raise refusal from None
                self.on_error(index, refusal)
        return list(groups.values())

    def requests(self, groups: list[list[int]]) -> Iterator[Request]:
        for rows in groups:
            if self.prompts.strategy == "auto":
                yield from self._share_media(rows, self._try_directly)
            else:
                yield from self._answer_all(rows, None)

    def _answer_all(self, rows: list[int], context: object) -> Sequence[Request]:
        record = self.records[rows[0]]
        if self._describes and has_media(record) and record["description"] is None:

            def ask_questions(description: Completion) -> Sequence[Request]:
                def ask(context: object) -> list[Request]:
                    return [self._answer(index, context, description) for index in rows]

                if len(rows) == 1:
                    return ask(description.context)
                # A template may write the description otherwise than it was generated. It is then read again, once.
                opening = to_messages(record, self.prompts, reason=False, description=description.text)
                return [
                    self._request(rows, "reply", opening, 0, lambda read: ask(read.context), description.context, True)
                ]

            messages, limit = description_request(record, self.prompts), self.max_description_tokens
            return [self._request(rows, "description", messages, limit, ask_questions, context, keep_context=True)]
        return self._share_media(rows, lambda rows, context: [self._answer(row, context) for row in rows], context)

    def _share_media(
        self, rows: list[int], then: Callable[[list[int], object], Sequence[Request]], context: object = None
    ) -> Sequence[Request]:
        """Prefill what the rows' chats have in common once, ahead of their questions."""
        record, is_auto = self.records[rows[0]], self.prompts.strategy == "auto"
        if context is not None or not has_media(record) or (len(rows) == 1 and not is_auto):
            return then(rows, context)
        description = record["description"] if self._describes and not is_auto else None
        opening = to_messages(record, self.prompts, reason=False, description=description)
        return [self._request(rows, "reply", opening, 0, lambda read: then(rows, read.context), keep_context=True)]

    def _try_directly(self, rows: list[int], context: object) -> list[Request]:
        """The unsure rows wait for the others, so that one description serves them all."""
        pending, unsure = set(rows), list[int]()

        def settle(index: int) -> Sequence[Request]:
            pending.remove(index)
            return self._answer_all(sorted(unsure), context) if unsure and not pending else []

        def request_for(index: int) -> Request:
            def judge(completion: Completion) -> Sequence[Request]:
                reply = self._reply(index, completion, described=False, reasoned=False)
                confidence = _answer_probability(completion, reply)
                if confidence >= self.confidence_threshold:
                    if self.on_text:
                        self.on_text("reply", reply.text)
                    self.on_reply(index, dataclasses.replace(reply, confidence=confidence))
                else:
                    self._first_tries[index] = (completion, confidence)
                    unsure.append(index)
                return settle(index)

            def give_up(error: Exception) -> Sequence[Request]:
                self._give_up([index], error)
                return settle(index)

            messages = to_messages(self.records[index], self.prompts, reason=False)
            request = self._request([index], "reply", messages, self.max_new_tokens, judge, context)
            return dataclasses.replace(
                request, needs_logprobs=True, schema=self.schema, on_text=None, on_error=request.on_error and give_up
            )

        return [request_for(index) for index in rows]

    def _answer(self, index: int, context: object, generated: Completion | None = None) -> Request:
        record = self.records[index]
        described = self._describes and has_media(record)
        description = (generated.text if generated else record["description"]) if described else None

        def deliver(completion: Completion) -> list[Request]:
            reply = dataclasses.replace(
                self._reply(index, completion, described, self._reasons), description=description
            )
            if generated:
                reply = dataclasses.replace(
                    reply, description_tokens=generated.num_tokens, description_finish_reason=generated.finish_reason
                )
            if index in self._first_tries:
                first_try, confidence = self._first_tries.pop(index)
                reply = dataclasses.replace(
                    reply, new_tokens=reply.new_tokens + first_try.num_tokens, confidence=confidence
                )
            self.on_reply(index, reply)
            return []

        messages = to_messages(record, self.prompts, reason=self._reasons, description=description)
        request = self._request([index], "reply", messages, self.max_new_tokens, deliver, context)
        if self.schema and self._reasons:
            return self._reason_freely(index, request, self.schema)
        return dataclasses.replace(request, schema=self.schema)

    def _reason_freely(self, index: int, request: Request, schema: Schema) -> Request:
        """Unless the reasoning ends in an answer that fits the schema, a further turn asks for one."""

        def conclude(reasoning: Completion) -> Sequence[Request]:
            thoughts = "\n\n".join(filter(None, (reasoning.thoughts, reasoning.text))) or None
            answer = extract_object(reasoning.text) if reasoning.finish_reason == "stop" else None
            if answer and schema.is_met_by(answer):
                if request.on_text:
                    request.on_text(answer)
                return request.then(dataclasses.replace(reasoning, text=answer, thoughts=thoughts))

            def deliver(completion: Completion) -> Sequence[Request]:
                num_tokens = reasoning.num_tokens + completion.num_tokens
                return request.then(dataclasses.replace(completion, thoughts=thoughts, num_tokens=num_tokens))

            messages = json_request(request.messages, reasoning.text)
            last = self._request([index], "reply", messages, self.max_new_tokens, deliver, reasoning.context)
            return [dataclasses.replace(last, schema=schema)]

        return dataclasses.replace(request, then=conclude, keep_context=True, on_text=None)

    def _request(
        self,
        rows: list[int],
        stage: Stage,
        messages: list[Message],
        max_new_tokens: int,
        then: Callable[[Completion], Sequence[Request]],
        context: object = None,
        keep_context: bool = False,
    ) -> Request:
        """The request that `rows` wait for. The first of them names it."""
        record_id, on_text = self.records[rows[0]]["id"], self.on_text
        return Request(
            messages=messages,
            max_new_tokens=max_new_tokens,
            then=then,
            row_name=row_name(rows[0], record_id),
            # A seed for each request, so that a sample does not depend on what shares its batch, or on the row's place.
            seed=xxhash.xxh32_intdigest(f"{self.seed} {record_id} {self._repeats.get(rows[0], 0)} {stage}".encode()),
            context=context,
            keep_context=keep_context,
            is_description=stage == "description",
            on_text=(lambda text: on_text(stage, text)) if on_text else None,
            on_error=functools.partial(self._give_up, rows) if self.on_error else None,
        )

    def _give_up(self, rows: list[int], error: Exception) -> Sequence[Request]:
        for index in rows:
            self._first_tries.pop(index, None)
            if self.on_error:
                self.on_error(index, error)
        return []

    def _reply(self, index: int, completion: Completion, described: bool, reasoned: bool) -> Reply:
        record = self.records[index]
        cut_off = completion.finish_reason == "length"
        answer = read_answer(completion.text, record["choices"], reasoned=reasoned, cut_off=cut_off)
        if self.schema:
            answer = None if cut_off else extract_object(completion.text)
        paths: list[Strategy] = ["cod", "cod+cot"] if described else ["direct", "cot"]
        return Reply(
            id=record["id"],
            strategy=paths[reasoned],
            description=None,
            thoughts=completion.thoughts,
            text=completion.text,
            answer=answer,
            choice=answer if record["choices"] else None,
            new_tokens=completion.num_tokens,
            description_tokens=0,
            image_tokens=self._image_tokens[index],
            finish_reason=completion.finish_reason,
            description_finish_reason=None,
            confidence=None,
        )


def media_identity(record: Record, with_description: bool) -> tuple[object, ...] | None:
    """Equal for records whose first turn of Chain-of-Description is the same. None if there is nothing to describe."""
    if not has_media(record):
        return None
    keys = tuple(medium.digest for medium in record_media(record))
    return keys, record["system"], *record["image_marks"], with_description and record["description"]


def _answer_probability(completion: Completion, reply: Reply) -> float:
    """For a choice, the probability of its letter alone: doubt about the wording is no doubt about the answer."""
    if reply.answer is None or completion.finish_reason == "length" or not completion.token_logprobs:
        return 0.0
    letter = [logprob for text, logprob in completion.token_logprobs if re.sub(r"\W", "", text) == reply.choice]
    return math.exp(letter[-1] if letter else sum(logprob for _, logprob in completion.token_logprobs))
