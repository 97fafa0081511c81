import math

import pytest
import torch
from transformers import TrainerCallback

from tests.training.runs import changed, make_trainer, weights
from transformers_vilamr.errors import InputError


def spoil_batch(trainer, number, spoil):
    """`spoil` takes that batch's loss and returns another."""
    compute_loss, batches = trainer.compute_loss, iter(range(1, 100))
    trainer.compute_loss = lambda *args, **kwargs: (spoil if next(batches) == number else torch.clone)(
        compute_loss(*args, **kwargs)
    )


def with_infinite_gradients(loss):
    loss.register_hook(lambda gradient: gradient * math.inf)
    return loss


SAVING = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "per_device_train_batch_size": 1}


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_run_stops_before_the_step_whose_loss_is_not_finite(assembled, tmp_path, value):
    trainer = make_trainer(*assembled, tmp_path, gradient_accumulation_steps=2, **SAVING)
    spoil_batch(trainer, 3, lambda loss: loss * value)
    with pytest.raises(InputError, match=r"the loss of step 2 is not finite.*Lower `learning_rate`"):
        trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_a_first_loss_that_is_not_finite_blames_the_model(assembled, tmp_path):
    assembled[0].lm_head.weight.data[0] = math.nan
    with pytest.raises(InputError, match=r"first loss is not finite.*Check the model's weights"):
        make_trainer(*assembled, tmp_path).train()


@pytest.mark.parametrize("settings", [SAVING, {"max_steps": 2}], ids=["checkpoint", "last step"])
def test_weights_that_are_not_finite_are_never_saved(assembled, tmp_path, settings):
    trainer = make_trainer(*assembled, tmp_path, **settings)
    spoil_batch(trainer, 2, with_infinite_gradients)
    with pytest.raises(InputError, match="the weights after step 2 are not finite"):
        trainer.train()
    assert not (tmp_path / "checkpoint-2").exists()


def test_a_step_that_the_scaler_skips_is_no_divergence(assembled, tmp_path):
    skipped = []

    class Watching(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            skipped.append(trainer.accelerator.optimizer_step_was_skipped)

    trainer = make_trainer(*assembled, tmp_path, max_steps=3, optim="adamw_torch")
    trainer.add_callback(Watching())
    # Accelerate makes a scaler only for a GPU.
    trainer.accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type)
    spoil_batch(trainer, 2, with_infinite_gradients)
    before = weights(trainer.model)
    trainer.train()
    assert skipped == [False, True, False]
    assert changed(before, trainer.model)
