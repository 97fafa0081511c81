import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, AutoProcessor
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl import chat_template_utils as known_templates

import transformers_vilamr as vilamr
from tests import tiny
from tests.stock_tools.tuning import (
    QUESTION,
    adapted_parts,
    arguments,
    assert_other_logits,
    assert_same_logits,
    data,
    logged,
    reply,
)

MIXED_IMAGES = [[tiny.image(0)], [], [tiny.image(1, (90, 30)), tiny.image(2)]]


def with_tiles(checkpoint, max_tiles):
    AutoProcessor.from_pretrained(checkpoint, max_tiles=max_tiles).save_pretrained(checkpoint)
    assert AutoProcessor.from_pretrained(checkpoint).image_processor.max_tiles == max_tiles
    return checkpoint


@pytest.mark.parametrize("given", ["model", "path"])
def test_sft_learns_and_its_output_loads(assembled, checkpoint, tmp_path, given):
    model, processor = assembled
    trainer = SFTTrainer(
        model if given == "model" else checkpoint,
        arguments(SFTConfig, tmp_path / "out", max_steps=6),
        train_dataset=data(*({"images": images, "completion": reply("red")} for images in MIXED_IMAGES)),
        processing_class=processor if given == "model" else None,
    )
    batch = next(iter(trainer.get_train_dataloader()))
    expected_loss = trainer.model(**batch).loss.item()
    trainer.train()
    trainer.save_model()

    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(expected_loss, rel=1e-3)
    assert losses[-1] < losses[0] / 2
    reloaded = AutoModel.from_pretrained(tmp_path / "out"), AutoProcessor.from_pretrained(tmp_path / "out")
    assert_same_logits(tiny.logits(*reloaded), tiny.logits(trainer.model, processor))


def test_bare_lora_config_lets_a_grafts_conv_branch_learn(grafted, tmp_path):
    checkpoint, processor = tiny.save(tmp_path / "graft", *grafted), grafted[1]
    trainer = SFTTrainer(
        checkpoint,
        arguments(SFTConfig, tmp_path / "out", max_steps=4),
        train_dataset=data({"completion": reply("red")}, {"completion": reply("blue")}),
        peft_config=LoraConfig(),
    )
    assert adapted_parts(trainer.model) == {"connector", "language_model"}
    trainer.train()
    trainer.save_model()
    tuned = AutoModel.from_pretrained(tmp_path / "out")
    assert_same_logits(tiny.logits(tuned, processor), tiny.logits(trainer.model, processor))

    def without_conv_features(model):
        with model.model.conv_tower.register_forward_hook(lambda module, _, features: torch.zeros_like(features)):
            return tiny.logits(model, processor)

    assert_same_logits(without_conv_features(grafted[0]), tiny.logits(*grafted))
    assert_other_logits(without_conv_features(tuned), tiny.logits(tuned, processor))


@pytest.mark.parametrize("use_lora", [False, True])
def test_gradient_accumulation_equals_one_batch(checkpoint, tmp_path, use_lora):
    def step(batch_size):
        """With plain SGD and no clipping, a step is the gradient."""
        options = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 2 // batch_size}
        torch.manual_seed(0)
        trainer = SFTTrainer(
            checkpoint,
            arguments(SFTConfig, tmp_path, max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0, **options),
            train_dataset=data({"completion": reply("A")}, {"completion": reply("red green " * 25)}),
            peft_config=LoraConfig() if use_lora else None,
        )
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        trainer.train()
        return torch.cat([parameter.detach().flatten() for parameter in trainer.model.parameters()]) - before

    together = step(batch_size=2)
    assert together.norm() > 0.1
    assert (step(batch_size=1) - together).norm() < 1e-3 * together.norm()


def supervised_texts(model, processor, folder):
    messages = [*QUESTION, *reply("red"), {"role": "user", "content": "And now?"}, *reply("blue")]
    rows = [{"messages": messages, "images": images} for images in MIXED_IMAGES]
    trainer = SFTTrainer(
        model,
        arguments(SFTConfig, folder, assistant_only_loss=True),
        train_dataset=Dataset.from_list(rows),
        processing_class=processor,
    )
    labels = trainer.data_collator(list(trainer.train_dataset))["labels"]
    return {processor.decode(row[row != -100]) for row in labels}


def assemble_with_template(parts, folder, template):
    language_model = tiny.language_model(folder, tokenizer=tiny.byte_level_tokenizer(chat_template=template))
    return vilamr.assemble(language_model, parts.vision_tower, parts.conv_tower, max_tiles=4)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, " red<|im_end|> blue<|im_end|>"),
        (known_templates.smollm2_chat_template, "red<|im_end|>\nblue<|im_end|>\n"),
        (known_templates.qwen2_5_chat_template, "red<|im_end|>\nblue<|im_end|>\n"),
        (known_templates.llama3_1_chat_template, "red<|eot_id|>blue<|eot_id|>"),
        (known_templates.gemma_chat_template, "red<end_of_turn>\nblue<end_of_turn>\n"),
    ],
    ids=["none", "SmolLM2", "Qwen2.5", "Llama 3.1", "Gemma"],
)
def test_assistant_only_loss_on_an_assembled_model(parts, tmp_path, template, expected):
    model, processor = assemble_with_template(parts, tmp_path, template)
    assert supervised_texts(model, processor, tmp_path) == {expected}


def test_assistant_only_loss_on_a_smolvlm_graft(grafted, tmp_path):
    model, processor = grafted
    processor.chat_template = known_templates.smolvlm_v2_chat_template
    assert supervised_texts(model, processor, tmp_path) == {" red<end_of_utterance>\n blue<end_of_utterance>\n"}


@pytest.mark.parametrize("template", [tiny.CHATML, known_templates.qwen3_chat_template], ids=["unknown", "Qwen3"])
def test_template_that_trl_cannot_mark_unchanged_is_kept_and_refused(parts, tmp_path, template):
    model, processor = assemble_with_template(parts, tmp_path, template)
    assert processor.chat_template.endswith(template)
    with pytest.raises(ValueError, match="generation"):
        supervised_texts(model, processor, tmp_path)


@pytest.mark.parametrize(("max_tiles", "use_lora"), [(1, False), (4, True)])
def test_dpo_prefers_the_chosen_reply(checkpoint, tmp_path, max_tiles, use_lora):
    pair = {"chosen": reply("red"), "rejected": reply("blue")}
    trainer = DPOTrainer(
        with_tiles(checkpoint, max_tiles),
        args=arguments(DPOConfig, tmp_path / "out", max_steps=4),
        train_dataset=data(*(pair | {"images": images} for images in MIXED_IMAGES)),
        peft_config=LoraConfig() if use_lora else None,
    )
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=1e-3)
    assert logged(trainer, "rewards/accuracies")[-1] == 1
    assert logged(trainer, "rewards/margins")[-1] > 0.1


@pytest.mark.parametrize(("max_tiles", "use_lora"), [(1, False), (4, True)])
def test_grpo_raises_the_reward(checkpoint, tmp_path, max_tiles, use_lora):
    def low_ids(completion_ids, **_):
        return [float(ids[0] < 150) for ids in completion_ids]

    options = {"num_generations": 8, "per_device_train_batch_size": 24, "max_completion_length": 1, "beta": 0.001}
    trainer = GRPOTrainer(
        with_tiles(checkpoint, max_tiles),
        low_ids,
        arguments(GRPOConfig, tmp_path / "out", max_steps=10, learning_rate=0.03, **options),
        train_dataset=data(*({"images": images} for images in MIXED_IMAGES)),
        peft_config=LoraConfig() if use_lora else None,
    )

    def expected_reward():
        chats = [tiny.chat(QUESTION[0]["content"], *images) for images in MIXED_IMAGES]
        last_logits = torch.stack([tiny.logits(trainer.model, trainer.processing_class, chat)[0, -1] for chat in chats])
        return last_logits.softmax(-1)[:, :150].sum(-1).mean()

    before = expected_reward()
    trainer.train()
    assert expected_reward() > before + 0.2
