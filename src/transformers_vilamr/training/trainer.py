"""`ViLaMRTrainer`."""

import contextlib
import copy
import dataclasses
import functools
import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate.utils import is_peft_model
from huggingface_hub import ModelCard
from peft import PeftConfig
from peft.helpers import disable_input_dtype_casting
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel, ProcessorMixin, TrainingArguments
from trl import SFTTrainer

from ..chat.prompts import Prompts, store_thinking
from ..chat.template import stop_token_ids
from ..checkpoints import resuming
from ..checkpoints.adapters import AdapterSaver, save_final
from ..checkpoints.loading import load_processor
from ..data.loading import load_examples
from ..errors import InputError
from ..model.model_card import lend_card
from ..runs.folder import locked
from ..runtime.attention import delegate_attention, kernels_for_changing_shapes
from ..runtime.families import context_length, without_adapters
from ..runtime.image_features import concatenate
from . import distributed, precision, preparation, trainable
from .accuracy import generated_accuracy
from .batches.frozen_towers import BatchImage
from .divergence import DivergenceCheck
from .learning_rates import fill_in_learning_rates, split_off_connector
from .loss import TokenMeans, score_with_own_head, scoring_only, without_repeated_rows
from .model_card import build_model_card
from .order.schedule import Schedule
from .preflight import DataSummary, RowMeasurer, check_rows, thinking_for


class ViLaMRTrainer(SFTTrainer):
    """
    `trl.SFTTrainer` with the progressive curriculum, for a ViLaMR or another vision-language model.

    Args:
        model: A model, with or without PEFT, or its Hub id or folder.
        args: A `ViLaMRTrainingConfig`.
        train_dataset: What `load_examples` returns or takes.
        eval_dataset: The same, or a dict of them.
        processing_class: The model's processor.
        peft_config: A bare `LoraConfig()` adapts the language model's linear layers and trains the connector whole.
        prompts: The wording to train with, which the saved model remembers. Defaults to the model's own.
        kwargs: The other arguments of `trl.SFTTrainer`, except `data_collator` and `formatting_func`.
    """

    _tag_names = [*SFTTrainer._tag_names, "vilamr"]

    def __init__(
        self,
        model: PreTrainedModel | str | Path,
        args: TrainingArguments | None = None,
        *,
        train_dataset: Any,
        eval_dataset: Any = None,
        processing_class: ProcessorMixin | None = None,
        peft_config: PeftConfig | None = None,
        prompts: Prompts | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("data_collator") or kwargs.get("formatting_func"):
            raise InputError("`ViLaMRTrainer` makes its own batches. To make yours, use `trl.SFTTrainer`.")
        args = preparation.copy_config(args)
        if isinstance(model, str | Path):
            if peft_config and (revision := (args.model_init_kwargs or {}).get("revision")):
                peft_config = copy.copy(peft_config)
                peft_config.revision = revision  # Otherwise the adapter loads on its base's latest.
            quantization = kwargs.pop("quantization_config", None)
            model, processing_class = preparation.load_named_model(model, processing_class, args, quantization)
        distributed.check_not_sharded(model)
        trainable.check_has_no_loose_adapter(model)
        if processing_class is None and not model.name_or_path:
            raise InputError("Pass the processor that came with this model as `processing_class`.")
        processor = processing_class or load_processor(model.name_or_path, trust_remote_code=args.trust_remote_code)
        has_adapter = peft_config is not None or is_peft_model(model)
        fill_in_learning_rates(args, model, has_adapter)
        precision.scale_loss_if_needed(args, model)
        if args.use_cpu and model.use_kernels and model.device.type != "cpu":  # Moving it would keep a GPU's kernels.
            model.set_use_kernels(True, device_map={"": "cpu"})
        args.max_length = args.max_length or context_length(model)
        args.remove_unused_columns = False
        args.logging_nan_inf_filter = False  # It hides a loss that is not finite, and waits for the device to do so.
        self._needs_logits = any(
            (kwargs.get("compute_metrics"), kwargs.get("compute_loss_func"), args.label_smoothing_factor)
        )

        super().__init__(
            model,
            args,
            data_collator=list,  # Ours needs the model as TRL leaves it.
            train_dataset=load_examples(train_dataset),
            eval_dataset=preparation.load_eval_examples(eval_dataset),
            processing_class=processor,
            peft_config=peft_config and trainable.confine_adapter(peft_config, model, args),
            **kwargs,
        )
        # The Qwens declare otherwise, and each batch would then count alike, whatever its number of tokens.
        self.model_accepts_loss_kwargs = True
        trainable.freeze_and_upcast(self.model, args, has_adapter)
        self._inner = without_adapters(self.model)
        self.args.thinking = thinking_for(self.train_dataset, processor, args.thinking)
        self.data_collator, self._frozen_towers = preparation.build_input_pipeline(
            self.model,
            processor,
            prompts or Prompts.from_processor(processor),
            self.args,
            self._needs_logits or self.aux_loss_enabled,
        )
        self._layer_kinds, self._is_delegated = self.data_collator.layer_kinds, False
        generation_config = self._inner.generation_config
        generation_config.eos_token_id = stop_token_ids(generation_config, self.data_collator.encoder.template)
        self._set_up_schedule()
        distributed.check_launch(self.accelerator, self.args, self.schedule.data)
        if self.is_fsdp_enabled:
            distributed.choose_fsdp_units(self.accelerator.state.fsdp_plugin, self._inner, args.freeze_towers)
        self._token_means = {mode: TokenMeans(args.device) for mode in ("train", "eval")}
        self._divergence = DivergenceCheck(self.accelerator)
        self.add_callback(self._divergence)
        if peft_config:
            lend_card(self._inner, self.model)
        output_dir, base_digest = Path(args.output_dir), self.layout.get(resuming.BASE_DIGEST)
        self._adapter_saver = AdapterSaver(self.model, processor, output_dir, base_digest) if has_adapter else None
        self._is_saving_checkpoint = False
        # `Trainer` would count and delete every folder named `checkpoint-*`, also a user's copy or another run's.
        self._checkpoint_limit, self.args.save_total_limit = self.args.save_total_limit, None
        self.dataset_name: str | None = None  # For the model card.

    def _set_up_schedule(self) -> None:
        args, collator = self.args, self.data_collator
        self._measurer = RowMeasurer(collator, args.max_length)
        self._summaries: dict[int, DataSummary] = {}
        data = self._summary_of(self.train_dataset)
        for dataset in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
            if dataset is not None:
                self._summary_of(dataset)
        self.schedule = Schedule(data, args)
        self.add_callback(self.schedule)
        # What a resumed run must share with its checkpoint.
        self.layout = {f"prompts.{name}": text for name, text in vars(collator.prompts).items() if name != "strategy"}
        self.layout |= resuming.run_layout(self.schedule.layout(), args)
        self.layout |= resuming.model_layout(self.model, self.processing_class, args.output_dir)
        seen_once = self.schedule.images_seen_once(args.per_device_train_batch_size)
        self._seen_once = {f"{collator.fingerprint}-{key}" for key in seen_once}
        if not args.plain_captions:
            store_thinking(self.processing_class, args.thinking)
            dataclasses.replace(collator.prompts, strategy=data.strategy).store_in(self.processing_class)
        fsdp_checkpoints = self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.activation_checkpointing
        if args.checkpoint_if_needed and not fsdp_checkpoints:
            batch_tokens = sum(heapq.nlargest(args.per_device_train_batch_size, data.estimated_lengths))
            shards = args.world_size if self.is_fsdp_enabled else 1
            args.activation_checkpointing = trainable.needs_checkpointing(self._inner, batch_tokens, args, shards)

    def _summary_of(self, dataset: datasets.Dataset) -> DataSummary:
        """A data set is checked the first time it is seen. Its summary keeps it alive, and so its id unique."""
        if id(dataset) not in self._summaries:
            self._summaries[id(dataset)] = check_rows(dataset, self._measurer)
        return self._summaries[id(dataset)]

    def _get_dataloader(self, dataset: datasets.Dataset, *args: Any, **kwargs: Any) -> DataLoader:
        return super()._get_dataloader(self._summary_of(dataset).records, *args, **kwargs)

    def _get_train_sampler(self, train_dataset: datasets.Dataset | None = None) -> Sampler[int]:
        return self.schedule.sampler

    def create_optimizer(self, model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            split_off_connector(super().create_optimizer(model), self.model, self.args)
        return self.optimizer

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        with locked(Path(self.args.output_dir)) if self.is_world_process_zero() else contextlib.nullcontext():
            checkpoint = resuming.resolve_checkpoint(resume_from_checkpoint, self.args.output_dir)
            self.check_can_train(checkpoint)
            if checkpoint and resuming.adopt_conv_input(Path(checkpoint), self._inner):
                self.data_collator.fingerprint += "-vit-pixels"  # Its cached features must not pass for the others'.
            self._write_base(checkpoint)
            if self.args.world_size > 1 and not self.is_fsdp_enabled and self.model_wrapped is self.model:
                distributed.forget_evaluation_setup(self.model)
            self.accelerator.print(self.schedule.summary())
            try:
                output = super().train(checkpoint, **kwargs)
            finally:
                self._flush_features()
            if self.state.best_model_checkpoint and self._checkpoint_limit == 1:  # The latest was kept only to resume.
                self._rotate(self.state.best_model_checkpoint)
            return output

    def _flush_features(self) -> None:
        if self._frozen_towers and self._frozen_towers.cache:
            self._frozen_towers.cache.flush()

    def check_can_train(self, checkpoint: str | None) -> None:
        """Refuse, before anything is written, a checkpoint of another run or a folder that cannot take the result."""
        if checkpoint:
            resuming.check_layout(Path(checkpoint), self.layout)
        if self._adapter_saver:
            self._adapter_saver.check_destination(Path(self.args.output_dir), self._is_pushed)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its final checkpoint, `Trainer` would take one step too many.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # A change of mode makes Transformers choose each layer's `forward` anew, which would undo `_attention`.
        self.model.train()
        # Under autocast, PEFT would copy each layer's input to float32 only for it to be cast back.
        no_casts = disable_input_dtype_casting(self.model, active=self.args.bf16 or self.args.fp16)
        no_copies = precision.casting_weights_twice(self._inner) if self.args.bf16 else contextlib.nullcontext()
        # Activation checkpointing runs the layers again in the backward pass.
        with no_casts, no_copies, self._attention():
            return self._divergence.add(super().training_step(*args, **kwargs))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        sizes = len(self.schedule.sampler), self.args.per_device_train_batch_size
        batches = (without_repeated_rows(batch, self.accelerator, *sizes) for batch in epoch_iterator)
        return super().get_batch_samples(batches, *args, **kwargs)

    def prediction_step(self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        sizes = len(self.callback_handler.eval_dataloader.dataset), self.args.per_device_eval_batch_size
        return super().prediction_step(model, without_repeated_rows(inputs, self.accelerator, *sizes), *args, **kwargs)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        inputs = dict(inputs)
        places, pools, _ = (inputs.pop(name) for name in ("label_places", "label_pools", "label_rows"))
        scored = []
        inputs |= self._image_inputs(inputs.pop("images"))
        if "attend" in inputs:
            inputs["attend"] = inputs["attend"].to(self.args.device)
        if self._needs_logits:
            del inputs["shift_labels"]
        # TRL counts a pack's tokens by its position ids, of which M-RoPE has three for each token.
        positions = {"position_ids": inputs["position_ids"]} if "attend" in inputs else {}
        if positions:
            inputs["position_ids"] = inputs["position_ids"][0]

        def forward(**model_inputs: Any) -> Any:
            model_inputs |= positions
            if self.is_fsdp_enabled:
                outputs = distributed.forward_sharded(model, self._inner, model_inputs)
            elif self.args.device.type == "cpu" and not (self._needs_logits or self.aux_loss_enabled):
                outputs = score_with_own_head(model, model_inputs)
            else:
                outputs = model(**model_inputs)
            if model_inputs.get("fused_lm_head"):
                scored.append(outputs)
            return outputs

        with self._attention(), contextlib.nullcontext() if self._needs_logits else scoring_only(self._inner, places):
            result = super().compute_loss(forward, inputs, return_outputs, num_items_in_batch)
        self._token_means[self._mode].add(result[0] if return_outputs else result, scored[0], pools)
        return result

    def _image_inputs(self, images: list[BatchImage]) -> dict[str, Any]:
        if self._frozen_towers:
            return self._frozen_towers.model_inputs(images, self._seen_once)
        return self._prepare_input(concatenate([image.pixels or {} for image in images]))

    @contextlib.contextmanager
    def _attention(self) -> Iterator[None]:
        """Between steps the model has its own attention back, so that callbacks can use it."""
        if self._layer_kinds is None or self._is_delegated:
            yield
            return
        with delegate_attention(self._inner, self._layer_kinds) as undo, kernels_for_changing_shapes(self.args.device):
            undo.callback(setattr, self, "_is_delegated", False)
            self._is_delegated = True
            yield

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._token_means["train"].collect(self.accelerator)[0]
        if "loss" in logs and (current_round := self.schedule.round_of(self.state.global_step)):
            logs["round"] = current_round
        super().log(logs, start_time)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        known_names = list(self.eval_dataset) if isinstance(self.eval_dataset, dict) else []
        if eval_dataset is not None and not (isinstance(eval_dataset, str) and eval_dataset in known_names):
            eval_dataset = preparation.load_eval_examples(eval_dataset)
        return super().evaluate(eval_dataset, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        if self.is_fsdp_enabled:  # An evaluation before training shards the model, and one rank cannot save that.
            self._write_base()
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        self._flush_features()
        by_pool, overall = self._token_means["eval"].collect(self.accelerator)
        self._metrics["eval"] |= {name: [mean] for name, mean in (by_pool | overall).items()}  # TRL logs these.
        output.metrics[f"{metric_key_prefix}_loss"] = overall["loss"]
        if self.args.eval_max_new_tokens and not self.args.plain_captions:
            settings = {"max_new_tokens": self.args.eval_max_new_tokens, "metric": self.args.eval_metric}
            with distributed.unsharded(self.accelerator, self.model, self._inner):
                scores = generated_accuracy(self.model, self.processing_class, dataloader.dataset, **settings)
            output.metrics.update({f"{metric_key_prefix}_{name}": score for name, score in scores.items()})
        return output

    @property
    def _is_pushed(self) -> bool:
        return self.hub_model_id is not None

    def _write_base(self, resumed: str | None = None) -> None:
        if self._adapter_saver and self.args.should_save:
            self._adapter_saver.check_destination(Path(self.args.output_dir), self._is_pushed)
            self._adapter_saver.write_base(Path(resumed) if resumed else None)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        self._is_saving_checkpoint = True
        try:
            with resuming.saving_checkpoint(checkpoint, self.accelerator, self.args.should_save):
                super()._save_checkpoint(model, trial)
        finally:
            self._is_saving_checkpoint = False
        self._rotate(str(checkpoint))

    def _rotate(self, kept: str) -> None:
        if self.args.should_save:
            protected = [kept, self.state.best_model_checkpoint]
            resuming.rotate_checkpoints(str(Path(kept).parent), self.layout, self._checkpoint_limit, protected)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # The state comes next, and marks every rank's files as written.

    def _save(self, output_dir: str | None = None, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        save_as_trainer_does = functools.partial(super()._save, state_dict=state_dict)
        if not self.args.should_save:
            return
        if self._is_saving_checkpoint:  # Never merged: resuming would load the whole model and skip the adapter.
            save_as_trainer_does(str(folder))
            resuming.save_layout(folder, self.layout)
            if self._adapter_saver:
                self._adapter_saver.record_base(folder)
        else:
            save_final(folder, save_as_trainer_does, self._adapter_saver, self._is_pushed, str(self._card(folder)))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        # An adapter whose base is on this disk is of no use on the Hub, and would later shadow the merged model.
        if not (self._adapter_saver and self._adapter_saver.must_merge(is_pushed=True)):
            super()._push_from_checkpoint(checkpoint_folder)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        self.dataset_name = dataset_name or self.dataset_name
        # TRL asks for one at each checkpoint, when the folder may still hold an earlier model.
        if self.is_world_process_zero() and (self._is_pushed or not self._is_saving_checkpoint):
            folder = Path(self.args.output_dir)
            self._card(folder, [tags] if isinstance(tags, str) else tags).save(folder / "README.md")

    def _card(self, folder: Path, tags: list[str] | None = None) -> ModelCard:
        return build_model_card(
            self._inner.config,
            self.args,
            self.schedule,
            model_id=self.hub_model_id or folder.resolve().name,
            dataset_name=self.dataset_name,
            tags=[*self._tag_names, *(tags or [])],
            has_adapter=self._adapter_saver is not None,
        )
