"""A training run's checkpoints. Resuming skips a number of steps, which is right only if the settings are as before."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from transformers import PreTrainedModel, ProcessorMixin, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME

from ..errors import InputError
from ..model.adapter_base import saved_weights_digest
from ..model.configuration_vilamr import PIXEL_STATISTICS
from ..runs.fingerprints import digest
from ..runs.folder import RunFolder
from .loading import BASE_FOLDER
from .saving import explaining_write_errors, flush

BASE_DIGEST = "base model's weights_digest"
_LAYOUT_FILE = "run_layout.json"
# How the names start of the settings that may change when a run resumes. They decide where it runs, how fast, and what
# it reports. The batch size is compared as the global one.
_WITHOUT_EFFECT = re.compile(
    "output_dir|resume_|save_|enable_jit|push_|hub_|log|include_|disable_tqdm|report_|run_name|project|trackio_|debug"
    "|eval_|batch_eval|prediction_|.*_full_eval|do_|skip_memory|per_device_|gradient_accumulation|local_rank|use_cpu"
    "|dataloader_|dataset_num|ddp_|fsdp|deepspeed|accelerator_|parallelism_|torch_|.*liger|activation_|gradient_check"
    "|tf32|full_determinism|use_cache|feature_cache|pack_rows|pad_to|max_length|trust_|model_init|restore_callback"
)
_CHOOSING_THE_BEST = {"eval_metric", "eval_max_new_tokens"}
# An adapter's base is compared by its weights.
_ADAPTER_NOTES = {"base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "peft_version"}


def checkpoints(output_dir: str | Path) -> list[Path]:
    """The latest comes first. A copy that the user has named, such as `checkpoint-500-best`, is left out."""
    folders = [path for path in Path(output_dir).glob("checkpoint-*") if path.is_dir()]
    numbered = {int(step): path for path in folders if (step := path.name.removeprefix("checkpoint-")).isdecimal()}
    return [numbered[step] for step in sorted(numbered, reverse=True)]


def last_checkpoint(output_dir: str | Path) -> Path | None:
    """The latest checkpoint whose save was finished."""
    return next(filter(_is_finished, checkpoints(output_dir)), None)


def resolve_checkpoint(requested: str | bool | None, output_dir: str) -> str | None:
    """True stands for the last finished checkpoint. `Trainer` would take the last one, even if it is half written."""
    if requested is not True:
        return requested or None
    if not (checkpoint := last_checkpoint(output_dir)):
        raise InputError(f"'{output_dir}' holds no checkpoint to resume from.")
    return str(checkpoint)


def remove_checkpoint(checkpoint: Path) -> None:
    """The trainer's state goes first, so that what an interruption leaves does not count as finished."""
    (checkpoint / TRAINER_STATE_NAME).unlink(missing_ok=True)
    shutil.rmtree(checkpoint, ignore_errors=True)


@contextlib.contextmanager
def saving_checkpoint(checkpoint: Path, accelerator: Accelerator, is_writer: bool) -> Iterator[None]:
    """The save never mixes with an earlier try at this step, and gives its space back if it fails."""
    if is_writer:
        remove_checkpoint(checkpoint)
    accelerator.wait_for_everyone()
    try:
        with explaining_write_errors(checkpoint):
            yield
    finally:
        if is_writer and not _is_finished(checkpoint):
            remove_checkpoint(checkpoint)


def rotate_checkpoints(output_dir: str, layout: dict[str, Any], limit: int | None, kept: list[str | None]) -> None:
    """Remove this run's oldest checkpoints, down to `limit`. The `kept` ones stay, and count towards it."""
    if not limit or limit < 0:
        return
    names = {Path(path).name for path in kept if path}
    others = [path for path in checkpoints(output_dir) if path.name not in names and is_of_run(path, layout)]
    if surplus := others[max(limit - len(names), 0) :]:
        for name in names:
            flush(Path(output_dir, name))
    for checkpoint in surplus:
        remove_checkpoint(checkpoint)


def run_layout(order: dict[str, Any], args: TrainingArguments) -> dict[str, Any]:
    """What a resumed run must share with its checkpoint: the rows' `order`, and each setting that is not harmless."""
    settings = {name: value for name, value in args.to_dict().items() if not _WITHOUT_EFFECT.match(name)}
    if args.load_best_model_at_end:  # Then evaluation decides which weights are saved.
        settings |= {name: value for name, value in args.to_dict().items() if name in _CHOOSING_THE_BEST}
    if args.lr_scheduler_type == "constant":  # Then no step depends on how many follow, so a run can be extended.
        del settings["max_steps"], settings["num_train_epochs"]
    return order | {name: value for name, value in settings.items() if name not in order}


def model_layout(model: PreTrainedModel, processor: ProcessorMixin, output_dir: str) -> dict[str, Any]:
    """The same for the model. Each setting has its own entry, so that one that a later release adds is passed over."""
    adapter = model.active_peft_config.to_dict() if hasattr(model, "active_peft_config") else {}
    quantization = json.loads(model.config.to_json_string(use_diff=False)).get("quantization_config") or {}
    images = json.loads(processor.image_processor.to_json_string())
    layout = {
        "use_peft": bool(adapter),
        "model's dtype": str(model.dtype).removeprefix("torch."),
        "quantization": quantization,
        "chat template_digest": digest([processor.chat_template]),
    }
    layout |= {name: value for name, value in adapter.items() if name not in _ADAPTER_NOTES}
    layout |= {name: images.get(name) for name in processor.image_processor.valid_kwargs.__annotations__}
    # A model in the output folder is the run's own, and changes as the run saves.
    if (name := model.name_or_path) and not Path(name).resolve().is_relative_to(Path(output_dir).resolve()):
        layout[BASE_DIGEST] = saved_weights_digest(name, adapter.get("revision"))
    plain = {name: sorted(value) if isinstance(value, set) else value for name, value in layout.items()}
    return json.loads(json.dumps(plain, default=str))


def save_layout(checkpoint: Path, layout: dict[str, Any]) -> None:
    RunFolder(checkpoint, _LAYOUT_FILE).write_manifest(layout)


def check_layout(checkpoint: Path, layout: dict[str, Any]) -> None:
    folder = RunFolder(checkpoint, _LAYOUT_FILE)
    if not (folder.is_started and _is_finished(checkpoint)):
        raise InputError(f"'{checkpoint}' is not a finished checkpoint of `ViLaMRTrainer`, so it cannot be resumed.")
    saved = folder.read_manifest()
    # An earlier release, or a run from Python in place of a recipe, recorded fewer settings.
    folder.check_is_same_run(saved, {name: value for name, value in layout.items() if name in saved})


def adopt_conv_input(checkpoint: Path, model: PreTrainedModel) -> bool:
    """
    If the run began with the ViT's pixels in its conv tower, as in the first release, make the model go on so.

    A script that grafts or assembles its model again would otherwise change them midway. Returns whether it did.
    """
    stored = [path for folder in (checkpoint, checkpoint.parent / BASE_FOLDER) for path in folder.glob(CONFIG_NAME)]
    if model.name_or_path or not getattr(model.config, "conv_mean", None) or not stored:
        return False
    if json.loads(stored[0].read_bytes()).get("conv_mean"):
        return False
    if getattr(model.config, "conv_image_size", None):
        raise InputError(
            f"`conv_image_size` meant something else when '{checkpoint}' was saved. To resume, load the model from "
            f"'{stored[0].parent}' in place of building it again."
        )
    model.config.update(dict.fromkeys(PIXEL_STATISTICS))
    model.base_model.conv_tower.statistics.clear()
    return True


def is_of_run(checkpoint: Path, layout: dict[str, Any]) -> bool:
    try:
        check_layout(checkpoint, layout)
    except InputError:
        return False
    return True


def _is_finished(checkpoint: Path) -> bool:
    """`Trainer` writes its state last."""
    try:
        return bool(json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()))
    except OSError, ValueError:
        return False
