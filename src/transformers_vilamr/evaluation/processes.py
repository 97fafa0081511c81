"""The processes of `accelerate launch`, or the only one."""

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

from accelerate import PartialState
from torch import distributed

from ..errors import InputError
from ..generation.endpoint import EndpointError, EndpointFatalError
from ..runtime.devices import default_device, is_launched


class Processes:
    """Its constructor also selects this process's GPU."""

    def __init__(self) -> None:
        if is_launched() and not distributed.is_initialized():
            PartialState(cpu=default_device().type == "cpu")
        is_shared = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if is_shared else 0
        self.count = distributed.get_world_size() if is_shared else 1

    def on_main[T](self, job: Callable[[], T]) -> T:
        """Once all are here, the first process runs `job`, and all get its result or its error."""
        if self.count == 1:
            return job()
        distributed.barrier(self._group)
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [job()]
            except Exception as error:
                distributed.broadcast_object_list([_for_other_processes(error)], src=0, group=self._group)
                raise
        distributed.broadcast_object_list(outcome, src=0, group=self._group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def share_of(self, groups: Sequence[list[int]]) -> list[int]:
        """This process's rows, in order. Groups stay whole, and each goes to the process that has the fewest rows."""
        shares: list[list[int]] = [[] for _ in range(self.count)]
        for group in sorted(groups, key=len, reverse=True):
            min(shares, key=len).extend(group)
        return sorted(shares[self.rank])

    @functools.cached_property
    def _group(self) -> Any:
        # One process can finish hours before another, and the default group gives up after minutes.
        return distributed.new_group(backend="gloo", timeout=datetime.timedelta(days=30))


def _for_other_processes(error: Exception) -> Exception:
    """An error of the same kind that is sure to pickle. Only the first process has the traceback of a bug."""
    for kind in (InputError, OSError, EndpointFatalError, EndpointError):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError(f"The first process failed with {error!r}.")
