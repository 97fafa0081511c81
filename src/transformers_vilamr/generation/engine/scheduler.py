"""A small generation engine on the model's own forward pass. Rows join and leave the batch at every step."""

import collections
import itertools
from typing import NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch.utils.hooks import RemovableHandle

from ...chat.media_inputs import concatenate
from ...chat.messages import Message
from ...errors import InputError
from ...runtime.attention import delegated_attention
from ...runtime.cpu_attention import fast_vision_attention
from ...runtime.devices import free_memory
from ...runtime.packed_weights import packed_weights
from ...runtime.positions import as_position_ids
from ..drafts import Drafter
from ..local import LocalModel
from ..requests import RequestQueue
from .cache import CachedAttention, KeyValueCache, Span
from .request import Row
from .sampling import TokenChooser


class _Limits(NamedTuple):
    max_rows: int  # More rows no longer make a token cheaper.
    prompt_tokens: int  # The same for reading prompts.
    new_media: int  # The same for encoding. A CPU is fastest while one image's activations stay in its cache.
    step_cost: int  # What a step costs before its first token, counted in tokens.
    least_probability: float  # Of any draft. On a CPU, a lone row's step of several tokens costs 1.4 steps of one.
    drafting_rows: int  # With more, drafts save no time, since they widen every row's attention.


_CPU_LIMITS = _Limits(max_rows=64, prompt_tokens=256, new_media=1, step_cost=40, least_probability=0.4, drafting_rows=8)
_ACCELERATOR_LIMITS = _Limits(
    max_rows=256, prompt_tokens=4096, new_media=64, step_cost=400, least_probability=0.05, drafting_rows=256
)
# The rest is for the cache's growth, the contexts that wait for their follow-ups, and the activations.
_CACHE_SHARE_OF_MEMORY = 0.6


class Engine:
    """The `Backend` for models that can run unpadded. A step is one forward pass over all running rows."""

    def __init__(self, local: LocalModel, batch_size: int | None = None) -> None:
        self.local = local
        self.model = local.model
        self.device = self.model.device
        self.limits = _CPU_LIMITS if self.device.type == "cpu" else _ACCELERATOR_LIMITS
        self.max_rows = batch_size or self.limits.max_rows
        self.cache_tokens = _CACHE_SHARE_OF_MEMORY * free_memory(self.device) / self._cache_bytes_per_token()
        self.chooser = TokenChooser(local.config)
        self.drafter = Drafter() if self.chooser.can_check_drafts else None
        self.stop_tokens = set(local.config.eos_token_id)
        config = self.model.config
        self.placeholders = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "audio", "video")}

        self.cache = KeyValueCache()
        self.running: list[Row] = []  # By slot.
        self.waiting: collections.deque[Row] = collections.deque()

    def check(self, messages: list[Message], reserved_tokens: int) -> None:
        self.local.check(messages, reserved_tokens)

    def run(self, queue: RequestQueue) -> None:
        # Inference mode is a little faster, but FSDP cannot train on with weights that it gathered there.
        no_gradients = torch.no_grad() if torch.distributed.is_initialized() else torch.inference_mode()
        with no_gradients, packed_weights(self.model):
            self._run(queue)

    def _run(self, queue: RequestQueue) -> None:
        while True:
            try:
                self._admit(queue)
                if not self.running:
                    return
                self._step()
            except Exception as error:
                if len(self.running) <= 1 or not should_reduce_batch_size(error):
                    raise
                self._start_over_with_fewer_rows()
            self._release_finished(queue)

    def _admit(self, queue: RequestQueue) -> None:
        # A placeholder that a model generated would be mistaken for part of a new row's image.
        if any(self.placeholders.intersection(row.ids[row.num_cached :]) for row in self.running):
            return
        prompt_tokens, new_media = self.limits.prompt_tokens, self.limits.new_media
        while len(self.running) < self.max_rows and prompt_tokens > 0 and new_media > 0:
            if not self.waiting:
                if (turn := queue.pop()) is None:
                    return
                try:
                    self.waiting.append(Row(turn, self.local))
                except ValueError as error:
                    raise InputError(f"{turn.row_name}: {error}") from None
                except RuntimeError:  # If memory ran out, the run goes on, and must not be without this turn.
                    queue.put_back([turn])
                    raise
            longest = max(row.max_length for row in (self.waiting[0], *self.running))
            if self.running and (len(self.running) + 1) * longest > self.cache_tokens:
                return
            row = self.waiting.popleft()
            self.running.append(row)
            if row.context and row.reusable:
                row.num_cached = row.reusable
                self.cache.restore(row.context.snapshot, [other.num_cached for other in self.running])
            row.context = row.turn.context = None  # The last follow-up to start frees the snapshot.
            if self.drafter:
                self.drafter.learn(row.ids[: row.prompt_length], row.num_cached, generated=False)
            prompt_tokens -= row.prompt_length - row.num_cached
            new_media -= len(row.unread_media())

    def _step(self) -> None:
        rows = self.running
        # Rows that have just joined are the last ones. They read their prompts in the same pass.
        num_decoding = sum(row.num_cached >= row.prompt_length for row in rows)
        drafts = [self._draft(row) if slot < num_decoding else [] for slot, row in enumerate(rows)]
        # After starting over, a row reads its prompt apart from its reply, which may hold a placeholder.
        fed = [
            row.ids[row.num_cached :] + draft if slot < num_decoding else row.ids[row.num_cached : row.prompt_length]
            for slot, (row, draft) in enumerate(zip(rows, drafts, strict=True))
        ]
        spans = [Span(row.num_cached, len(tokens)) for row, tokens in zip(rows, fed, strict=True)]
        ends = itertools.accumulate(map(len, fed))
        scored = [index for end, draft in zip(ends, drafts, strict=True) for index in range(end - len(draft) - 1, end)]
        positions = torch.cat([row.positions(len(tokens)) for row, tokens in zip(rows, fed, strict=True)], dim=1)
        media = concatenate([tensors for row in rows[num_decoding:] for tensors in row.unread_media()])

        with delegated_attention(self.model), fast_vision_attention(self.model), self._scoring_only(scored):
            logits = self.model(
                input_ids=torch.tensor([list(itertools.chain(*fed))], device=self.device),
                position_ids=as_position_ids(positions).to(self.device),
                use_cache=False,
                attend=CachedAttention(self.cache, [spans[:num_decoding], spans[num_decoding:]], self.device),
                **{name: self._to_model(tensor) for name, tensor in media.items()},
            ).logits[0]
        chosen = self.chooser.choose(logits, [row.ids for row in rows], [row.generator for row in rows])

        first = 0
        for row, span, draft in zip(rows, spans, drafts, strict=True):
            row.num_cached += span.count - len(draft)
            if row.num_cached == len(row.ids) < row.max_length:
                self._accept(row, draft, chosen[first : first + len(draft) + 1], logits[first:])
            first += len(draft) + 1

    def _scoring_only(self, positions: list[int]) -> RemovableHandle:
        """Like `logits_to_keep`, which Qwen2-Audio takes and ignores."""
        index = torch.tensor(positions, device=self.device)
        return self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, index])

    def _draft(self, row: Row) -> list[int]:
        if self.drafter is None or len(self.running) > self.limits.drafting_rows:
            return []
        # A drafted token costs one token's time. If it is right, it saves its row's share of a whole step.
        least_probability = len(self.running) / (len(self.running) + self.limits.step_cost)
        draft = self.drafter.draft(row.ids, max(least_probability, self.limits.least_probability))
        draft = itertools.takewhile(lambda token: token not in self.placeholders, draft)
        return list(itertools.islice(draft, row.max_length - len(row.ids) - 1))

    def _accept(self, row: Row, draft: list[int], chosen: list[int], logits: torch.Tensor) -> None:
        """Keep the model's tokens for as long as the draft had foreseen them, and one more."""
        start = len(row.ids)
        for index, token in enumerate(chosen):
            row.ids.append(token)
            if row.turn.needs_logprobs:
                row.logprobs.append(logits[index].float().log_softmax(-1)[token].item())
            if token in self.stop_tokens or draft[index : index + 1] != [token]:
                break
        row.num_cached = len(row.ids) - 1
        if self.drafter:
            self.drafter.learn(row.ids, start, generated=True)
        if row.turn.on_text:
            text = self.local.decode(row.generated)
            if not self._is_finished(row):
                text = text.rstrip("\ufffd")  # Half of a character.
            row.turn.on_text(text[len(row.streamed_text) :])
            row.streamed_text = text

    def _is_finished(self, row: Row) -> bool:
        stopped = len(row.ids) > row.prompt_length and row.ids[-1] in self.stop_tokens
        return stopped or len(row.ids) >= row.max_length

    def _release_finished(self, queue: RequestQueue) -> None:
        """The last row takes over each freed slot, so that the running rows stay one slice of the cache."""
        for slot in reversed(range(len(self.running))):
            row = self.running[slot]
            if not self._is_finished(row):
                continue
            context = row.to_context(self.cache.save(slot, row.num_cached)) if row.turn.keep_context else None
            last = self.running.pop()
            if last is not row:
                self.cache.move(len(self.running), slot, last.num_cached)
                self.running[slot] = last
            logprobs = row.logprobs if row.turn.needs_logprobs else None
            queue.complete(row.turn, self.local.completion(row.generated, logprobs, context))

    def _start_over_with_fewer_rows(self) -> None:
        """Out of memory. The rows keep what they have generated, and read it again."""
        self.max_rows = len(self.running) // 2
        for row in reversed(self.running):
            row.num_cached = 0
            self.waiting.appendleft(row)
        self.running, self.cache = [], KeyValueCache()
        clear_device_cache(garbage_collection=True)

    def _to_model(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.model.dtype if tensor.is_floating_point() else None)

    def _cache_bytes_per_token(self) -> int:
        config = self.model.config.get_text_config()
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return 2 * config.num_hidden_layers * heads * head_size * self.model.dtype.itemsize
