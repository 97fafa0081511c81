"""The trainer's settings."""

import logging
from dataclasses import dataclass, field

import torch
from trl import SFTConfig

from ..errors import InputError
from ..evaluation.scoring.metrics import load_metric
from ..runtime.devices import default_device, has_fast_bfloat16
from .order.curriculum import check_ratios

logger = logging.getLogger(__name__)

LEARNING_RATES = ("learning_rate", "connector_learning_rate", "conv_learning_rate")
# TRL's settings that this trainer would otherwise take and ignore, with what to do instead.
_REPLACED = {
    "packing": "Each batch runs without padding already; see `pack_rows`.",
    "padding_free": "Each batch runs without padding already; see `pack_rows`.",
    "auto_find_batch_size": "The rounds are laid out for one batch size. Set `per_device_train_batch_size`.",
    "dataloader_drop_last": "Every row is to be seen.",
}


@dataclass
class ViLaMRTrainingConfig(SFTConfig):
    """`trl.SFTConfig` with the curriculum's settings, and with defaults that suit it."""

    reasoning_ratios: list[float] | None = field(
        default=None,
        metadata={"help": "Each round's share of reasoning rows. For data with pools it defaults to 0.4, 0.6, 0.8."},
    )
    round_size: int | None = field(
        default=None,
        metadata={"help": "Rows in a round, rounded up to whole steps. By default, enough for every row to be seen."},
    )
    curriculum: bool = field(default=True, metadata={"help": "If false, data with pools trains in ordinary epochs."})
    connector_learning_rate: float | None = field(
        default=None, metadata={"help": "Defaults to 3e-5 beside an adapter, and to `learning_rate` otherwise."}
    )
    conv_learning_rate: float | None = field(
        default=None,
        metadata={
            "help": "For the connector's conv projection. Defaults to `connector_learning_rate` if that is given or "
            "the conv features are raw, and to `learning_rate` otherwise."
        },
    )
    thinking: bool | None = field(
        default=None,
        metadata={"help": "For a thinking model's template. Defaults to on for replies with thoughts, or else to off."},
    )
    freeze_towers: bool = field(default=True, metadata={"help": "If false, the image encoders train too."})
    freeze_language_model: bool = field(default=False, metadata={"help": "Train only the connector, as in Stage I."})
    plain_captions: bool = field(
        default=False, metadata={"help": "Feed each image and its reply with no chat text, as in Stage I."}
    )
    pack_rows: bool = field(
        default=True, metadata={"help": "Run a batch without padding, and an image that its rows share only once."}
    )
    max_rows_per_image: int = field(
        default=4, metadata={"help": "Up to this many rows about one image are drawn together. 1 shuffles freely."}
    )
    feature_cache_dir: str | None = field(
        default=None,
        metadata={
            "help": "For frozen towers' features. Defaults to $VILAMR_FEATURE_CACHE, or to Hugging Face's cache."
        },
    )
    feature_cache_gb: float = field(default=20.0, metadata={"help": "The cache's disk budget. 0 turns it off."})
    eval_max_new_tokens: int = field(
        default=256, metadata={"help": "The limit for the answers that evaluation generates. 0 reports only the loss."}
    )
    eval_metric: str = field(
        default="exact",
        metadata={"help": "Scores open answers: exact, numeric[:TOLERANCE], math, f1 or FILE.py:FUNCTION."},
    )

    learning_rate: float | None = field(
        default=None,
        metadata={"help": "Defaults to 4e-4 for an adapter, 5e-5 for full tuning and 2e-3 for the connector alone."},
    )
    num_train_epochs: float = field(default=1.0, metadata={"help": "Passes over the data, or over all the rounds."})
    lr_scheduler_type: str = field(default="cosine", metadata={"help": "One schedule spans all the rounds."})
    warmup_steps: float = field(default=0.03, metadata={"help": "Steps of warm-up, or their share if below 1."})
    max_length: int | None = field(
        default=None, metadata={"help": "A longer row is an error, and is never cut. Defaults to the model's context."}
    )

    def __post_init__(self) -> None:
        if self.reasoning_ratios is not None:
            check_ratios(self.reasoning_ratios)
        if not self.curriculum and (self.reasoning_ratios or self.round_size):
            raise InputError("With `curriculum=False` there are no rounds. Remove `reasoning_ratios` and `round_size`.")
        if self.max_rows_per_image < 1:
            raise InputError(f"`max_rows_per_image` must be at least 1, but is {self.max_rows_per_image}.")
        load_metric(self.eval_metric)  # A wrong name fails now, not at the first evaluation.
        for name, remedy in _REPLACED.items():
            if getattr(self, name):
                raise InputError(f"`ViLaMRTrainer` does not take `{name}`. {remedy}")
        if self.train_sampling_strategy != "random":
            raise InputError("`ViLaMRTrainer` orders the rows itself. Remove `train_sampling_strategy`.")

        self.use_cpu: bool = self.use_cpu or default_device().type == "cpu"
        self.dataloader_pin_memory: bool = self.dataloader_pin_memory and not self.use_cpu
        if self.bf16 is None and not self.fp16:  # type: ignore[has-type]
            self.bf16 = has_fast_bfloat16(torch.device("cpu") if self.use_cpu else default_device())

        # TRL always checkpoints. Left unset here, the trainer decides from the free memory.
        self.checkpoint_if_needed = self.activation_checkpointing is None and self.gradient_checkpointing is None  # type: ignore[has-type]
        if self.checkpoint_if_needed:
            self.activation_checkpointing = False
        super().__post_init__()
        if self.n_gpu > 1:  # `Trainer` would choose `nn.DataParallel`, which TRL refuses.
            logger.warning("Training on one GPU. To use all %d, start the script with `accelerate launch`.", self.n_gpu)
            self._n_gpu = 1
