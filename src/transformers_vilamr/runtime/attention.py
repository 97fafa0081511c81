"""Running several rows through a model as one sequence without padding, with attention supplied by the caller."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel, logging

from .families import LayerKind, num_shared_layers
from .recurrence import RunRecurrent, delegate_recurrence

logger = logging.get_logger(__name__)


class Attend(Protocol):
    """Mixes the tokens of a sequence that holds several chats."""

    # The places, in order, whose outputs are read. Layers that share earlier ones' keys get only these as queries.
    needed: torch.Tensor | None

    def __call__(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float | None,
        dropout: float,
    ) -> torch.Tensor:
        """(1, heads, tokens, head size) -> (1, tokens, heads, head size)"""

    def recur(self, layer: int, run: RunRecurrent, hidden_states: torch.Tensor) -> torch.Tensor:
        """(1, tokens, hidden) -> the same"""


# Under this implementation a decoder builds no mask, and its attention is the `attend` argument of the forward pass.
_DELEGATED = "vilamr_unpadded"
_kernel_lock = threading.RLock()


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float | None = None,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    return attend(module.layer_idx, query, key, value, scaling, dropout), None  # type: ignore[arg-type]


AttentionInterface.register(_DELEGATED, _attend)


def swap_attention(config: PreTrainedConfig, implementation: str, only_for: str | None = None) -> str:
    """Returns the implementation that it had. The public setter would check, and change, every sub-model too."""
    previous = config._attn_implementation
    if only_for in (None, previous):
        config._attn_implementation = implementation
    return previous


def hidden_keys(kind: LayerKind, positions: torch.Tensor, reach: torch.Tensor, num_keys: int) -> torch.Tensor:
    """(chats, queries) -> (chats, 1, queries, keys). `reach` is the end of a query's image, or else its position."""
    keys = torch.arange(num_keys, device=positions.device)
    is_hidden = keys > (reach if kind.is_bidirectional_in_images else positions)[:, None, :, None]
    return is_hidden if kind.window is None else is_hidden | (keys <= positions[:, None, :, None] - kind.window)


@contextlib.contextmanager
def kernels_for_changing_shapes(device: torch.device) -> Iterator[None]:
    """Leaves out cuDNN's attention, which plans anew for each shape. PyTorch has only a global switch for it."""
    if device.type != "cuda":
        yield
        return
    with _kernel_lock, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def _select_needed(states: Any, per_layer: Any, rotary: Any, masks: Any, *_: Any, attend: Attend, **__: Any) -> Any:
    """Gemma 4's last layers make no keys, so no other token depends on them. Its own way to use that fits one chat."""

    def select(values: torch.Tensor | None) -> torch.Tensor | None:
        return values if values is None or attend.needed is None else values.index_select(1, attend.needed)

    return select(states), select(per_layer), {name: tuple(map(select, pair)) for name, pair in rotary.items()}, masks


def _override(module: torch.nn.Module, name: str, method: Any, undo: contextlib.ExitStack) -> None:
    own = vars(module).get(name)
    undo.callback(*(setattr, module, name, own) if own else (delattr, module, name))
    setattr(module, name, method)


def delegate_attention(model: PreTrainedModel, kinds: Sequence[LayerKind]) -> contextlib.ExitStack:
    """Make the decoder mix its tokens through the `attend` argument. Closing the result undoes that."""
    decoder, undo = model.get_decoder(), contextlib.ExitStack()
    requested = swap_attention(decoder.config, _DELEGATED)
    undo.callback(swap_attention, decoder.config, requested)
    if requested not in ("sdpa", "eager", _DELEGATED):
        logger.warning_once(
            f"`{requested}` serves only the image encoder here. Packs and the generation engine run the language model "
            "without padding, on PyTorch's own attention kernels, which on a GPU include flash attention. To train "
            f"the language model with `{requested}`, set `pack_rows=False`."
        )
    for layer, kind in enumerate(kinds):
        if kind.recurrent_module:
            module = getattr(decoder.layers[layer], kind.recurrent_module)
            _override(module, "forward", delegate_recurrence(layer, module), undo)
    if num_shared_layers(model):
        _override(decoder, "_maybe_slice_kv_shared_inputs", _select_needed, undo)
    return undo
