"""One step of the engine: a forward pass of the model's own over all running requests, as one sequence."""

import itertools
from collections.abc import Sequence

import torch

from ...chat.media_inputs import concatenate
from ...runtime.attention import DELEGATED, kernels_for_changing_shapes, swap_attention
from ...runtime.cpu_attention import use_fast_vision_attention
from ...runtime.families import without_adapters
from ...runtime.packed_weights import pack_weights
from ..local import LocalModel
from .cache import CachedAttention, KeyValueCache, Span
from .request import RunningRequest
from .sampling import TokenChooser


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

    def __init__(self, local: LocalModel) -> None:
        self.model = local.model
        self.device, self.dtype = self.model.device, self.model.dtype
        self.cache = KeyValueCache()
        self.chooser = TokenChooser(local.config)
        inner = without_adapters(self.model)
        swap_attention(inner.get_decoder().config, DELEGATED)
        use_fast_vision_attention(inner)
        pack_weights(inner)
        self._head = _HeadOnLastTokens(inner.get_output_embeddings())
        inner.set_output_embeddings(self._head)

    def step(self, running: Sequence[RunningRequest]) -> None:
        """Give each request its next token. Those that have just joined come last, and are prefilled in this pass."""
        fed = [one.next_ids() for one in running]
        logits = self._forward(running, fed)
        chosen = self.chooser.choose(logits, [one.ids for one in running], [one.generator for one in running])
        for one, ids, token, scores in zip(running, fed, chosen, logits, strict=True):
            one.num_cached += len(ids)
            if one.num_cached == len(one.ids) < one.max_length:
                one.ids.append(token)
                if one.request.needs_logprobs:
                    one.logprobs.append(scores.float().log_softmax(-1)[token].item())

    def _forward(self, running: Sequence[RunningRequest], fed: list[list[int]]) -> torch.Tensor:
        """The logits after each request's last token."""
        decoding = sum(one.is_decoding for one in running)
        spans = [Span(one.num_cached, len(ids)) for one, ids in zip(running, fed, strict=True)]
        positions = torch.cat([one.next_positions() for one in running], dim=1)
        media = concatenate([span.prepared.tensors for one in running[decoding:] for span in one.unread_media()])
        self._head.places = torch.tensor([end - 1 for end in itertools.accumulate(map(len, fed))], device=self.device)
        with kernels_for_changing_shapes(self.device):
            return self.model(
                input_ids=torch.tensor([list(itertools.chain(*fed))], device=self.device),
                position_ids=positions.unsqueeze(1).squeeze(0).to(self.device),
                use_cache=False,
                attend=CachedAttention(self.cache, [spans[:decoding], spans[decoding:]], self.device),
                **{
                    name: tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
                    for name, tensor in media.items()
                },
            ).logits[0]

    def cache_bytes_per_token(self) -> int:
        config = self.model.config.get_text_config()
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return 2 * config.num_hidden_layers * heads * head_size * self.dtype.itemsize
