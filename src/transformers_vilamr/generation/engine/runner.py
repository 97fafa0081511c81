"""One step of the engine: a forward pass of the model's own over all running requests, as one sequence."""

import itertools
import math
from collections.abc import Sequence

import torch

from ...runtime.attention import delegate_attention, kernels_for_changing_shapes
from ...runtime.cpu_attention import use_fast_vision_attention
from ...runtime.families import LayerKind, without_adapters
from ...runtime.image_features import concatenate, to_model
from ...runtime.packed_weights import pack_weights
from ..local import LocalModel
from .cache import CachedAttention, KeyValueCache, Span
from .request import RunningRequest
from .sampling import TokenChooser
from .states import CachedRecurrence, Piece, StateCache


class _HeadOnLastTokens(torch.nn.Module):
    """Like `logits_to_keep`, which Qwen2-Audio takes and ignores."""

    def __init__(self, head: torch.nn.Module) -> None:
        super().__init__()
        self.head = head
        self.places = torch.empty(0)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.head(hidden_states[:, self.places])


class Runner:
    """It changes the modules of `local.model`, which is a view of the caller's."""

    def __init__(self, local: LocalModel, kinds: Sequence[LayerKind]) -> None:
        self.model, self.kinds = local.model, kinds
        self.device, self.dtype = self.model.device, self.model.dtype
        self.cache, self.states = KeyValueCache(), StateCache()
        self.chooser = TokenChooser(local.config)
        inner = without_adapters(self.model)
        delegate_attention(inner, kinds)
        use_fast_vision_attention(inner)
        pack_weights(inner)
        self._head = _HeadOnLastTokens(inner.get_output_embeddings())
        inner.set_output_embeddings(self._head)

    def step(self, running: Sequence[RunningRequest]) -> None:
        """Give each request its next token. Those that have just joined come last, and are prefilled in this pass."""
        fed = [one.next_ids() for one in running]
        logits = self._forward(running, fed)
        chosen = self.chooser.choose(logits, [one.ids for one in running], [one.generator for one in running])
        logprobs = {}
        if scored := [slot for slot, one in enumerate(running) if one.request.needs_logprobs]:
            # Read together, since each read waits for a GPU.
            values = logits[scored].float().log_softmax(-1)[range(len(scored)), [chosen[slot] for slot in scored]]
            logprobs = dict(zip(scored, values.tolist(), strict=True))
        for slot, (one, ids, token) in enumerate(zip(running, fed, chosen, strict=True)):
            one.num_cached += len(ids)
            if one.num_cached == len(one.ids) < one.max_length:
                one.ids.append(token)
                if one.request.needs_logprobs:
                    one.logprobs.append(logprobs[slot])

    def _forward(self, running: Sequence[RunningRequest], fed: list[list[int]]) -> torch.Tensor:
        """The logits after each request's last token."""
        decoding = sum(one.is_decoding for one in running)
        spans = [Span(one.num_cached, len(ids), one.next_reach()) for one, ids in zip(running, fed, strict=True)]
        positions = torch.cat([one.next_positions() for one in running], dim=1)
        media = concatenate([span.prepared.tensors for one in running[decoding:] for span in one.unread_media()])
        self._head.places = torch.tensor([end - 1 for end in itertools.accumulate(map(len, fed))], device=self.device)
        recur = None
        if any(kind.recurrent_module for kind in self.kinds):
            starts = itertools.accumulate(map(len, fed), initial=0)
            pieces = map(_pieces, range(len(running)), running, itertools.pairwise(starts), strict=True)
            recur = CachedRecurrence(self.states, list(pieces), self.device)
        with kernels_for_changing_shapes(self.device):
            return self.model(
                input_ids=torch.tensor([list(itertools.chain(*fed))], device=self.device),
                position_ids=positions.unsqueeze(1).squeeze(0).to(self.device),
                use_cache=False,
                attend=CachedAttention(
                    self.cache, [spans[:decoding], spans[decoding:]], self.device, self.kinds, recur
                ),
                **to_model(media, self.model) if media else {},
            ).logits[0]

    def cache_bytes(self) -> tuple[int, int]:
        """For each token, and for each request: its recurrent states, and two checkpoints of them."""
        config, per_token, per_request = self.model.config.get_text_config(), 0, 0
        for layer, kind in zip(config.per_layer_config, self.kinds, strict=True):
            if kind.recurrent_module:
                sizes = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
                per_request += 3 * torch.float32.itemsize * math.prod(getattr(layer, size, 0) for size in sizes)
            else:
                head_size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
                heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
                per_token += 2 * heads * head_size * self.dtype.itemsize
        return per_token, per_request


def _pieces(slot: int, one: RunningRequest, places: tuple[int, int]) -> list[Piece]:
    """A prompt that others will follow is read in two pieces, so that the state between them can be kept."""
    start, end = places
    cut = start + one.shared_length - one.num_cached
    if not (one.request.keep_context and start < cut < end):
        return [Piece(slot, range(start, end))]
    one.checkpoints = {one.shared_length: {}}
    return [Piece(slot, range(start, cut), one.checkpoints[one.shared_length]), Piece(slot, range(cut, end))]
