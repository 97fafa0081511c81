"""The run's plan: which rows come in which step."""

import itertools
import math
from typing import Any

import numpy as np
from transformers import TrainerCallback, TrainerState

from ...data.problems import Problems
from ...errors import InputError, counted
from ..configuration import ViLaMRTrainingConfig
from ..preflight import DataSummary
from .balancing import BalancedSampler
from .curriculum import DEFAULT_RATIOS, CurriculumSampler, EpochSampler


class Schedule(TrainerCallback):
    def __init__(self, data: DataSummary, args: ViLaMRTrainingConfig) -> None:
        self.data = data
        self.step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.order = self._choose_order(args)
        self.sampler = BalancedSampler(
            self.order, data.estimated_lengths, args.per_device_train_batch_size, self.step_size
        )
        self.steps_per_epoch = math.ceil(len(self.order) / self.step_size)
        self.num_steps = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.steps_per_epoch)
        )

    def _choose_order(self, args: ViLaMRTrainingConfig) -> EpochSampler:
        seed = args.seed if args.data_seed is None else args.data_seed
        grouping: dict[str, Any] = {"group_keys": self.data.group_keys, "max_group_size": args.max_rows_per_image}
        if not any(self.data.pools) and (args.reasoning_ratios or args.round_size):
            raise InputError(
                "`reasoning_ratios` and `round_size` need data with pools, but no row has a `pool`. Set each row's to "
                "'understanding' or 'reasoning', or remove these settings to train in ordinary epochs."
            )
        if not any(self.data.pools) or not args.curriculum:
            return EpochSampler(seed=seed, **grouping)
        problems = Problems(self.data.row_numbers)
        self.data.find_missing_pools(problems)
        problems.raise_if_any("have no pool")
        ratios, round_size = args.reasoning_ratios or DEFAULT_RATIOS, args.round_size
        if round_size is None and args.max_steps > 0:  # Or else a short run would never leave the first round.
            round_size = math.ceil(args.max_steps / len(ratios)) * self.step_size
            if (len(ratios) - 1) * round_size >= args.max_steps * self.step_size:  # The last round would not start.
                round_size = max(round_size - self.step_size, self.step_size)
        return CurriculumSampler(self.data.pools, ratios, round_size, seed, multiple_of=self.step_size, **grouping)

    def on_epoch_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        # `set_epoch` does not get through accelerate's wrappers on a resumed run.
        self.order.epoch = state.global_step // self.steps_per_epoch

    def round_of(self, step: int) -> int | None:
        """The round that a finished step belongs to. Both count from 1."""
        if not isinstance(self.order, CurriculumSampler):
            return None
        return (max(step, 1) - 1) % self.steps_per_epoch * self.step_size // self.order.round_size + 1

    def summary(self) -> str:
        if isinstance(self.order, CurriculumSampler):
            text = self.order.summary()
        else:
            text = f"Ordinary epochs of {counted(len(self.order), 'row')}."
        if self.num_steps < self.steps_per_epoch:
            text += f" The run stops after {self.num_steps:,} of the {self.steps_per_epoch:,} steps that this takes."
        return text

    def layout(self) -> dict[str, Any]:
        """All that decides which rows a step gets."""
        return {
            "data": self.data.fingerprint,
            "choice of trained replies_digest": self.data.untrained_digest,
            "global batch size": self.step_size,
            "seed": self.order.seed,
            "reasoning_ratios": getattr(self.order, "reasoning_ratios", None),
            "round_size": getattr(self.order, "round_size", None),
            "max_rows_per_image": self.order.max_group_size,
        }

    def images_seen_once(self, batch_size: int) -> set[str]:
        """The images that only one batch of the whole run holds, so that caching them would gain nothing."""
        if self.num_steps > self.steps_per_epoch:
            return set()
        rows = np.fromiter(itertools.islice(self.sampler, self.num_steps * self.step_size), dtype=np.int64)
        # By row first, so that the keys are then visited in the order in which they lie in memory.
        num_rows, batches = len(self.data.pools), np.arange(len(rows)) // batch_size
        first, last = np.full(num_rows, len(rows)), np.full(num_rows, -1)
        np.minimum.at(first, rows, batches)
        np.maximum.at(last, rows, batches)
        only_batch: dict[str, int | None] = {}  # None for an image that several batches hold.
        for keys, its_first, its_last in zip(self.data.image_keys, first.data, last.data, strict=True):
            for key in keys if its_last >= 0 else ():
                if its_first != its_last or only_batch.setdefault(key, its_first) != its_first:
                    only_batch[key] = None
        return {key for key, batch in only_batch.items() if batch is not None}
