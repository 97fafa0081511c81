"""One step of the engine: a forward pass of the model's own over all running requests, as one sequence."""

import itertools
import math
import weakref
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, logging

from ...runtime.attention import Attend, delegate_attention, kernels_for_changing_shapes
from ...runtime.cpu_attention import use_fast_vision_attention
from ...runtime.devices import Tensors, upload
from ...runtime.families import LayerKind, num_shared_layers, without_adapters
from ...runtime.image_features import concatenate, to_model
from ...runtime.packed_weights import pack_weights
from ...runtime.views import inference_view
from ..local import LocalModel
from .attention import KEY_MULTIPLE, CachedAttention, Span
from .cache import KeyValueCache, rounded_up
from .compiling import STEPS_BEFORE_COMPILING, compile_layers
from .cuda_graphs import CudaGraphs, has_hooks, row_bucket
from .decoding import DecodingAttention
from .prefixes import Prefix
from .request import RunningRequest
from .states import CachedRecurrence, Piece, StateCache

logger = logging.get_logger(__name__)

# Each length of the keys needs a CUDA graph of its own.
_GRAPH_KEY_MULTIPLE = 1024


class _HeadOnLastTokens(torch.nn.Module):
    """Like `logits_to_keep`, which Qwen2-Audio takes and ignores."""

    def __init__(self, head: torch.nn.Module) -> None:
        super().__init__()
        self.head = head
        self.places: torch.Tensor | None = None

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        # A model with shared layers has selected them already.
        is_selected = self.places is None or hidden_states.shape[1] == len(self.places)
        return self.head(hidden_states if is_selected else hidden_states[:, self.places])


class Runner:
    """It holds the caches, in which the running requests have the first slots, and a view of the model."""

    def __init__(self, local: LocalModel, kinds: Sequence[LayerKind]) -> None:
        self.kinds = kinds
        self.device, self.dtype = local.model.device, local.model.dtype
        self.is_recurrent = any(kind.recurrent_module for kind in kinds)
        self.cache, self.states = KeyValueCache(), StateCache()
        self._position_axes = local.encoder.family.position_axes  # type: ignore[union-attr]
        # Another thread may switch the adapters of the caller's model before the compiled view is made.
        self._source = inference_view(local.model)
        self.model = self._view()
        inner = without_adapters(self.model)
        use_fast_vision_attention(inner)
        pack_weights(inner)
        self._head = _HeadOnLastTokens(inner.get_output_embeddings())
        inner.set_output_embeddings(self._head)

        may_compile = not local.config.disable_compile and not has_hooks(inner)
        # A quantiser's kernels may wait for the host in ways that PyTorch does not see.
        may_capture = may_compile and self.device.type == "cuda" and not getattr(inner, "is_quantized", False)
        self._graphs = CudaGraphs(self.device) if may_capture and local.config.compile_config else None
        self._compiled: PreTrainedModel | None = None
        steps = 0 if local.config.compile_config else STEPS_BEFORE_COMPILING
        self._steps_before_compiling = steps if may_compile and self.device.type == "cpu" else math.inf

    def _view(self) -> PreTrainedModel:
        view = inference_view(self._source)
        # Undoing it breaks reference cycles, which would keep the packed weights until garbage is next collected.
        weakref.finalize(self, delegate_attention(without_adapters(view), self.kinds).close)
        return view

    def cache_bytes(self) -> tuple[int, int]:
        """For each token, and for each request: its recurrent states, and two checkpoints of them."""
        config, per_token, per_request = self.model.config.get_text_config(), 0, 0
        own_layers = len(self.kinds) - num_shared_layers(self.model)
        for layer, kind in zip(config.per_layer_config, self.kinds[:own_layers], strict=False):
            if kind.recurrent_module:
                sizes = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
                per_request += 3 * torch.float32.itemsize * math.prod(getattr(layer, size, 0) for size in sizes)
            else:
                head_size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
                heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
                per_token += 2 * heads * head_size * self.dtype.itemsize
        return per_token, per_request

    def resize(self, slots: int, tokens: int, running: Sequence[RunningRequest]) -> None:
        if self._graphs:
            self._graphs.clear()
        self.cache.resize(slots, tokens, [one.num_cached for one in running])
        self.states.resize(slots, len(running))

    def free(self) -> None:
        self.cache, self.states = KeyValueCache(), StateCache()
        self.resize(0, 0, [])

    def start(self, slot: int, one: RunningRequest) -> None:
        """Fill the slot with what the request's prefix holds of it."""
        one.num_cached, one.checkpoints = one.reusable, {}
        if one.prefix and one.num_cached:
            self.cache.restore(slot, one.prefix.snapshot, one.num_cached)
            if one.prefix.checkpoints:
                one.checkpoints = {one.num_cached: one.prefix.checkpoints[one.num_cached]}
        self.states.restore(slot, one.checkpoints.get(one.num_cached))

    def save(self, slot: int, one: RunningRequest) -> Prefix:
        has_decoded = one.num_cached > one.prompt_length
        checkpoints = one.checkpoints | ({one.num_cached: self.states.save(slot)} if has_decoded else {})
        identity = [*one.identity, *one.generated][: one.num_cached]
        return Prefix(identity, self.cache.save(slot, one.num_cached), checkpoints if self.is_recurrent else None)

    def move(self, source: int, target: int, one: RunningRequest) -> None:
        self.cache.move(source, target, one.num_cached)
        self.states.move(source, target)

    def step(self, running: Sequence[RunningRequest]) -> torch.Tensor:
        """Read each request's next tokens into the caches, and give the logits after its last one."""
        fed = [one.next_ids() for one in running]
        with kernels_for_changing_shapes(self.device):
            if all(one.is_decoding and len(ids) == 1 for one, ids in zip(running, fed, strict=True)):
                logits = self._decoding_step(running)
            else:
                logits = self._prefilling_step(running, fed)
        for one, ids in zip(running, fed, strict=True):
            one.num_cached += len(ids)
        return logits

    def _decoding_step(self, running: Sequence[RunningRequest]) -> torch.Tensor:
        inputs = [(one.ids[-1], one.num_cached, one.num_cached + one.position_shift) for one in running]
        key_length = max(one.num_cached for one in running) + 1
        if self._graphs is None:
            decode = self._decode_alone if len(running) == 1 else self._decode
            return decode(upload(inputs, self.device), rounded_up(key_length, KEY_MULTIPLE))
        # The rows that fill up the bucket write to free slots.
        inputs += [(inputs[0][0], 0, 0)] * (min(row_bucket(len(running)), self.cache.slots) - len(running))
        key_length = min(rounded_up(key_length, _GRAPH_KEY_MULTIPLE), self.cache.tokens)
        return self._graphs(self._decode, upload(inputs, self.device), key_length)[: len(running)]

    def _decode_alone(self, inputs: torch.Tensor, key_length: int) -> torch.Tensor:
        self._steps_before_compiling -= 1
        if self._steps_before_compiling >= 0:
            return self._decode(inputs, key_length)
        if self._compiled is not None:
            return self._decode(inputs, key_length, self._compiled)
        view, states = self._view(), self.states.save(0)
        without_adapters(view).set_output_embeddings(self._head)
        compile_layers(without_adapters(view))
        try:
            logits, self._compiled = self._decode(inputs, key_length, view), view
        except Exception as error:  # There may be no C++ compiler, or a layer that PyTorch cannot compile.
            logger.warning_once(f"Decoding goes on without compiling, which failed: {type(error).__name__}.")
            self._steps_before_compiling = math.inf
            self.states.restore(0, states)
            return self._decode(inputs, key_length)
        return logits

    def _decode(self, inputs: torch.Tensor, key_length: int, model: PreTrainedModel | None = None) -> torch.Tensor:
        """`inputs` has a row for each slot: its token, that token's place in the cache, and its position id."""
        ids, places, positions = inputs.T.contiguous()
        self._head.places = None
        attend = DecodingAttention(self.cache, self.states, self.kinds, places, key_length)
        return _forward(model or self.model, ids, positions.expand(self._position_axes, -1), attend, {})

    def _prefilling_step(self, running: Sequence[RunningRequest], fed: list[list[int]]) -> torch.Tensor:
        spans = [Span(one.num_cached, len(ids), one.next_reach()) for one, ids in zip(running, fed, strict=True)]
        bounds, recur = list(itertools.accumulate(map(len, fed), initial=0)), None
        if self.is_recurrent:
            pieces = map(_pieces, range(len(running)), running, itertools.pairwise(bounds), strict=True)
            recur = CachedRecurrence(self.states, list(pieces), self.device)
        media = [one.pixels[span.medium.digest]().tensors for one in running for span in one.media_from(one.num_cached)]
        attend = CachedAttention(self.cache, spans, self.device, self.kinds, recur)
        self._head.places = attend.needed
        return _forward(
            self.model,
            upload(list(itertools.chain(*fed)), self.device),
            upload(torch.cat([one.next_positions() for one in running], dim=1), self.device),
            attend,  # type: ignore[arg-type]
            to_model(concatenate(media), self.model),
        )


def _forward(
    model: PreTrainedModel, ids: torch.Tensor, positions: torch.Tensor, attend: Attend, media: Tensors
) -> torch.Tensor:
    positions = positions.unsqueeze(1).squeeze(0)
    return model(input_ids=ids[None], position_ids=positions, use_cache=False, attend=attend, **media).logits[0]


def _pieces(slot: int, one: RunningRequest, places: tuple[int, int]) -> list[Piece]:
    """A prompt that others will follow is read in two pieces, so that the state between them can be kept."""
    (start, end), length = places, one.checkpoint_length
    cut = start + length - one.num_cached
    if not start < cut < end:
        return [Piece(slot, range(start, end))]
    one.checkpoints = {length: {}}
    return [Piece(slot, range(start, cut), one.checkpoints[length]), Piece(slot, range(cut, end))]
