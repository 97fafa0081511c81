"""Small data sets and trainers for the training tests."""

import torch
from peft import LoraConfig

import transformers_vilamr as vilamr
from tests import tiny


def pooled_rows(understanding=4, reasoning=8, images=5):
    """Uneven lengths, shared images, a row with two images and one with none."""
    rows = [
        {
            "id": f"u{index}",
            "images": [tiny.image(index % images)],
            "question": f"Describe {index}.",
            "answer": "Blocks. " * (index + 1),
            "pool": "understanding",
        }
        for index in range(understanding)
    ]
    rows += [
        {
            "id": f"r{index}",
            "images": [tiny.image(index % images)],
            "question": f"Which {index}?",
            "choices": ["red", "green"],
            "answer": "AB"[index % 2],
            "rationale": "I see colours. " * (index % 3 + 1),
            "pool": "reasoning",
        }
        for index in range(reasoning)
    ]
    rows[-1]["images"] = []
    rows[-2]["images"] = [tiny.image(0), tiny.image(1)]
    return rows


def make_trainer(model, processor, output_dir, rows=None, peft_config=None, trainer_options=None, **settings):
    defaults = {
        "per_device_train_batch_size": 4,
        "bf16": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "warmup_steps": 0,
    }
    return vilamr.ViLaMRTrainer(
        model,
        args=vilamr.ViLaMRTrainingConfig(output_dir=str(output_dir), **defaults | settings),
        train_dataset=vilamr.load_examples(rows or pooled_rows()),
        processing_class=processor,
        peft_config=peft_config,
        **trainer_options or {},
    )


def active_lora():
    """Not zero at the start, so that both of its matrices get gradients."""
    return LoraConfig(init_lora_weights=False)


class Recording:
    """A collator that notes the ids of each batch. Loader workers pickle it, and note theirs in their own copy."""

    def __init__(self, collator):
        self.collator, self.batches, self.packs = collator, [], collator.packs

    def __call__(self, records):
        self.batches.append([record["id"] for record in records])
        return self.collator(records)


def record_batches(trainer):
    """A list that fills with the ids of each batch that the trainer makes."""
    trainer.data_collator = Recording(trainer.data_collator)
    return trainer.data_collator.batches


def loss_and_gradients(trainer, batches):
    """Of one step over these batches of row indexes."""
    trainer.model.zero_grad()
    inputs = [trainer.data_collator([trainer.train_dataset[row] for row in batch]) for batch in batches]
    count = trainer._get_num_items_in_batch(inputs, trainer.args.device)
    trainer.current_gradient_accumulation_steps = len(batches)
    loss = sum(trainer.training_step(trainer.model, batch, count) for batch in inputs)
    trainer._flush_features()
    return loss, gradients(trainer.model)


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def weights(model):
    return {name: weight.detach().cpu().clone() for name, weight in model.named_parameters()}


def changed(before, model):
    return {name for name, weight in weights(model).items() if not torch.equal(weight, before[name])}
