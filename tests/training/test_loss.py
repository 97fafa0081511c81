from types import SimpleNamespace

import pytest

from tests import tiny
from tests.training.runs import make_trainer, pooled_rows
from transformers_vilamr.training.loss import without_repeated_rows

MEANS = ("loss", "loss/understanding", "loss/reasoning", "entropy", "mean_token_accuracy")


@pytest.mark.parametrize("settings", [{}, {"pack_rows": False}, {"label_smoothing_factor": 0.1}])
def test_evaluation_does_not_depend_on_the_batch_size(assembled, tmp_path, settings):
    def means(size):
        trainer = make_trainer(*assembled, tmp_path, per_device_eval_batch_size=size, eval_max_new_tokens=0, **settings)
        metrics = trainer.evaluate(pooled_rows(understanding=3, reasoning=4))
        return [metrics[f"eval_{name}"] for name in MEANS]

    in_one_batch = means(7)
    assert means(1) == pytest.approx(in_one_batch, rel=1e-5)
    assert means(5) == pytest.approx(in_one_batch, rel=1e-5)
    assert min(in_one_batch[1:3]) < in_one_batch[0] < max(in_one_batch[1:3]) or "label_smoothing_factor" in settings


def test_a_chat_that_asks_with_an_image_alone_counts_in_the_accuracy(assembled, tmp_path):
    row = {"images": [tiny.image()], "messages": [{"role": "user", "content": "<image>"}]}
    row["messages"].append({"role": "assistant", "content": "Blocks."})
    assert make_trainer(*assembled, tmp_path, eval_max_new_tokens=1).evaluate([row])["eval_accuracy"] == 0


@pytest.mark.parametrize("settings", [{}, {"label_smoothing_factor": 0.1}])
def test_a_row_that_fills_up_a_last_batch_adds_nothing_to_the_loss(assembled, tmp_path, settings):
    trainer = make_trainer(*assembled, tmp_path, **settings)
    state = SimpleNamespace(end_of_dataloader=True)
    second_rank = SimpleNamespace(num_processes=2, process_index=1, even_batches=True, gradient_state=state)
    filled, real = (trainer.data_collator([trainer.train_dataset[row] for row in rows]) for rows in ([1, 0], [1]))
    filled = without_repeated_rows(filled, second_rank, num_rows=3, size=2)
    losses = [trainer.compute_loss(trainer.model, trainer._prepare_inputs(batch)).item() for batch in (filled, real)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
