"""What finished requests leave to later ones that start in the same way."""

import collections
import dataclasses
import weakref
from collections.abc import Hashable

from ...chat.template import common_prefix_length
from .cache import Snapshot
from .states import Checkpoint

# A request is compared with each prefix that opens as it does, and a server may get endless questions about one image.
_MOST_PER_OPENING = 16


@dataclasses.dataclass(eq=False)
class Prefix:
    identity: list[int]  # Of the tokens in the snapshot. See `EncodedChat.identity`.
    snapshot: Snapshot
    checkpoints: dict[int, Checkpoint] | None  # By length. Recurrent layers can go on only from one of these.
    # If it ends in a finished reply: all that the reply depends on, its ids and their log-probabilities.
    reply_key: Hashable = None
    reply: tuple[list[int], list[float]] | None = None

    @property
    def nbytes(self) -> int:
        states = [state for checkpoint in (self.checkpoints or {}).values() for state in checkpoint.values()]
        return sum(
            tensor.nbytes for tensor in [*self.snapshot.values(), *(one for state in states for one in state.values())]
        )

    def reusable_for(self, identity: list[int]) -> int:
        """A prompt's last token is always read again, for its logits."""
        shared = min(common_prefix_length(self.identity, identity), len(identity) - 1)
        if self.checkpoints is None:
            return shared
        return max((length for length in self.checkpoints if length <= shared), default=0)


class PrefixCache:
    """
    Finds every prefix that is alive. The latest are kept alive here, up to `budget` bytes, and others by the requests
    that are waiting to use them. It belongs to one model and one processor, so their settings need not be in its keys.
    """

    def __init__(self, budget: float) -> None:
        self._budget, self._kept_bytes = budget, 0
        self._kept: collections.OrderedDict[Prefix, None] = collections.OrderedDict()
        # By their tokens up to the end of the first medium.
        self._alive: dict[Hashable, weakref.WeakSet[Prefix]] = {}

    def add(self, opening: Hashable, prefix: Prefix) -> None:
        self._alive = {key: prefixes for key, prefixes in self._alive.items() if prefixes}
        siblings = self._alive.setdefault(opening, weakref.WeakSet())
        if len(siblings) >= _MOST_PER_OPENING and (
            oldest := next((one for one in self._kept if one in siblings), None)
        ):
            del self._kept[oldest]
            self._kept_bytes -= oldest.nbytes
        siblings.add(prefix)
        self._kept[prefix] = None
        self._kept_bytes += prefix.nbytes
        while self._kept and self._kept_bytes >= self._budget:
            self._kept_bytes -= self._kept.popitem(last=False)[0].nbytes

    def longest(self, opening: Hashable, identity: list[int], reply_key: Hashable) -> Prefix | None:
        """One that holds this very reply comes first."""
        best = max(
            self._alive.get(opening, ()),
            key=lambda prefix: (bool(prefix.reply) and prefix.reply_key == reply_key, prefix.reusable_for(identity)),
            default=None,
        )
        if best is not None and best in self._kept:
            self._kept.move_to_end(best)
        return best

    def release(self) -> None:
        """Keep none alive any longer."""
        self._kept.clear()
        self._kept_bytes = 0
