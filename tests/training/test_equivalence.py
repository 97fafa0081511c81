"""Every shortcut gives the loss and the gradients of stock calls on one row at a time."""

import pickle

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.training.runs import active_lora, gradients, loss_and_gradients, make_trainer, pooled_rows
from transformers_vilamr.building.named_model import load_pretrained
from transformers_vilamr.chat.messages import media_parts
from transformers_vilamr.media import load_image

pytestmark = pytest.mark.equivalence

ALL_ROWS = list(range(12))


def stock_loss_and_gradients(trainer, rows):
    """Inputs from the processor itself, and the loss from the model's own head."""
    model, processor, collator = trainer.model.train(), trainer.processing_class, trainer.data_collator
    model.zero_grad()
    total, count = 0, 0
    chats = [collator.messages(trainer.train_dataset[row]) for row in rows]
    # Each reply follows its own generation prompt.
    for messages in (chat[: index + 1] for chat in chats for index, turn in enumerate(chat) if turn["trained"]):
        images = [load_image(part["image"]) for part in media_parts(messages)]
        prompt = processor.apply_chat_template(messages[:-1], add_generation_prompt=True)
        whole = processor.apply_chat_template(messages).rstrip().removesuffix(collator.encoder.template.stop_token)
        if not whole.startswith(prompt):  # The prompt ends in an empty thought, which a finished turn lacks.
            whole = prompt + messages[-1]["content"][0]["text"]
        inputs, prompt_inputs = (
            processor(text=[text], images=[images] if images else None, return_tensors="pt").to(model.device)
            for text in (whole + collator.encoder.template.stop_token, prompt)
        )
        start = prompt_inputs["input_ids"].shape[1]
        logits = model(**inputs).logits[0, start - 1 : -1]
        total = total + torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, start:], reduction="sum")
        count += len(logits)
    (total / count).backward()
    return (total / count).detach(), gradients(model)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-3)
    assert sum(gradient.abs().sum() for gradient in expected[1].values()) > 0


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("pack_rows", [True, False])
@pytest.mark.parametrize("lora", [True, False])
def test_packed_shared_and_cached_equal_separate_and_live(assembled, tmp_path, lora, pack_rows, checkpointing):
    trainer = make_trainer(*assembled, tmp_path, peft_config=active_lora() if lora else None, pack_rows=pack_rows)
    expected = stock_loss_and_gradients(trainer, ALL_ROWS)
    if checkpointing:
        trainer.model.activation_checkpointing_enable()
    assert_same(loss_and_gradients(trainer, [ALL_ROWS]), expected)
    assert len(list(trainer.data_collator.cache.directory.glob("*.features"))) == 5
    assert_same(loss_and_gradients(trainer, [ALL_ROWS]), expected)


@pytest.mark.parametrize("pack_rows", [True, False])
@pytest.mark.parametrize("freeze_towers", [True, False])
@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen2_5_vl", "qwen3_vl"])
def test_stock_models_get_their_own_loss(stock_models, tmp_path, family, freeze_towers, pack_rows):
    folder = stock_models(family)
    rows = pooled_rows()
    rows[3]["images"] = [tiny.image(9, (20, 90))]
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    trainer = make_trainer(
        model, processor, tmp_path, rows, active_lora(), freeze_towers=freeze_towers, pack_rows=pack_rows
    )
    assert trainer.data_collator.packs == pack_rows
    expected = stock_loss_and_gradients(trainer, ALL_ROWS)
    for _ in ("live", "cached"):
        assert_same(loss_and_gradients(trainer, [ALL_ROWS]), expected)


@pytest.mark.parametrize(
    ("model_type", "config", "packs"),
    [
        ("llama", {"attn_implementation": "eager"}, True),
        ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, True),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 5.0}, True),
        ("gemma2", {"head_dim": 8, "sliding_window": 8, "attn_implementation": "eager"}, False),
    ],
)
def test_other_language_models(parts, tmp_path, model_type, config, packs):
    attention = config.pop("attn_implementation", "sdpa")
    folder = tiny.language_model(tmp_path / "lm", model_type, **config)
    model, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    model.set_attn_implementation(attention)
    trainer = make_trainer(model, processor, tmp_path, peft_config=active_lora())
    assert trainer.data_collator.packs == packs
    assert_same(loss_and_gradients(trainer, [ALL_ROWS]), stock_loss_and_gradients(trainer, ALL_ROWS))


def test_rows_that_share_an_image_run_its_tokens_once(assembled, tmp_path):
    model, processor = assembled
    trainer = make_trainer(model, processor, tmp_path)
    batch = trainer.data_collator([trainer.train_dataset[row] for row in (0, 4, 9, 1, 0)])
    assert (batch["input_ids"] == model.config.image_token_id).sum() == 2 * model.config.image_seq_length
    assert_same(loss_and_gradients(trainer, [[0, 4, 9, 1, 0]]), stock_loss_and_gradients(trainer, [0, 4, 9, 1, 0]))


@pytest.mark.parametrize("lora", [True, False])
def test_accumulated_equals_one_batch(assembled, tmp_path, lora):
    rows = [{"image": tiny.image(), "question": "Why?", "answer": answer} for answer in ("A", "the square " * 25)]
    trainer = make_trainer(*assembled, tmp_path, rows, active_lora() if lora else None)
    assert_same(loss_and_gradients(trainer, [[0], [1]]), loss_and_gradients(trainer, [[0, 1]]))


def test_accumulated_equals_one_batch_for_a_model_that_declines_token_counts(stock_models, tmp_path):
    folder = stock_models("qwen2_5_vl")
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    trainer = make_trainer(model, processor, tmp_path, peft_config=active_lora())
    assert_same(loss_and_gradients(trainer, [[0], [3]]), loss_and_gradients(trainer, [[0, 3]]))


def test_head_runs_only_on_labelled_positions(assembled, tmp_path):
    model, processor = assembled
    trainer, scored = make_trainer(model, processor, tmp_path), []
    model.register_forward_hook(
        lambda _, args, output: scored.append(output.get("logits", output.get("log_probs")).shape[1])
    )
    loss_and_gradients(trainer, [[0]])
    assert scored == [len(processor.tokenizer.encode("Blocks. ")) + 1]


def test_in_bfloat16_the_shortcuts_are_as_close_to_float32_as_the_plain_path(assembled, tmp_path):
    model, processor = assembled
    model = get_peft_model(model, active_lora())

    def flat_gradients(**settings):
        trainer = make_trainer(model, processor, tmp_path, **settings)
        with trainer.accelerator.autocast():
            _, by_name = loss_and_gradients(trainer, [ALL_ROWS])
        return torch.cat([gradient.flatten() for gradient in by_name.values()])

    exact = flat_gradients()
    packed, plain = ((flat_gradients(bf16=True, pack_rows=packs) - exact).norm() for packs in (True, False))
    assert 0 < packed < 2 * plain


@pytest.mark.parametrize("has_images", [True, False])
def test_in_a_bfloat16_model_cached_equals_live(checkpoint, tmp_path, has_images):
    model, processor = load_pretrained(checkpoint, dtype=torch.bfloat16)
    trainer = make_trainer(model, processor, tmp_path, peft_config=active_lora(), bf16=True)
    with trainer.accelerator.autocast():
        live, cached = (loss_and_gradients(trainer, [ALL_ROWS if has_images else [11]]) for _ in range(2))
    assert len(list(trainer.data_collator.cache.directory.glob("*.features"))) == 5 * has_images
    torch.testing.assert_close(cached[0], live[0])
    # A GPU adds up a shared token's gradients in no fixed order.
    live, cached = (torch.cat([gradient.flatten() for gradient in run[1].values()]) for run in (live, cached))
    assert (cached - live).norm() < 0.02 * live.norm()


@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen3_vl"])
def test_an_unknown_family_gets_its_own_loss_on_the_plain_path(stock_models, tmp_path, monkeypatch, family):
    monkeypatch.setattr("transformers_vilamr.runtime.families.FAMILIES", {})
    folder = stock_models(family)
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    trainer = make_trainer(model, processor, tmp_path, peft_config=active_lora())
    assert not trainer.data_collator.packs
    expected = stock_loss_and_gradients(trainer, ALL_ROWS)
    for _ in ("live", "cached"):
        assert_same(loss_and_gradients(trainer, [ALL_ROWS]), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [("smolvlm", {"do_image_splitting": False}), ("qwen2_5_vl", {"size": {"shortest_edge": 64, "longest_edge": 256}})],
)
def test_a_stock_models_own_resolution_settings_reach_the_batch(stock_models, tmp_path, family, options):
    def image_tokens(**settings):
        model, processor = load_pretrained(stock_models(family), **settings)
        trainer = make_trainer(model, processor, tmp_path)
        return (trainer.data_collator([trainer.train_dataset[0]])["input_ids"] == model.config.image_token_id).sum()

    assert 0 < image_tokens(image_processor_options=options) < image_tokens()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_packed_row_does_not_see_the_one_before_it(assembled, tmp_path, attention):
    model, processor = assembled
    model.set_attn_implementation(attention)
    rows = [{"image": tiny.image(seed), "question": text, "answer": "red"} for seed, text in enumerate("ABC")]
    trainer, hidden = make_trainer(model, processor, tmp_path, rows), []
    assert trainer.data_collator.packs
    model.model.language_model.register_forward_hook(lambda _, args, output: hidden.append(output[0][0].detach()))
    for first in (0, 1):
        loss_and_gradients(trainer, [[first, 2]])
    (first, last), (other_first, same_last) = (model.lm_head(states).chunk(2) for states in hidden)
    assert not torch.allclose(first, other_first, atol=1e-2)
    torch.testing.assert_close(last, same_last, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_loader_worker_takes_the_collator_without_the_model(stock_models, tmp_path, family):
    folder = stock_models(family)
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    loader = make_trainer(model, processor, tmp_path).get_train_dataloader()
    pickled = pickle.dumps((loader.collate_fn, loader.dataset))
    assert b"torch.nn" not in pickled
    collate, rows = pickle.loads(pickled)
    ours, theirs = loader.collate_fn(list(loader.dataset)), collate(list(rows))
    assert all(torch.equal(ours[name], theirs[name]) for name in ("input_ids", "position_ids", "shift_labels"))


@pytest.mark.parametrize(("model_type", "options", "is_graft"), tiny_families.GRAFTS_AND_STOCK)
def test_todays_families_get_their_own_loss_from_the_cache_and_in_a_pack(
    parts, tmp_path, model_type, options, is_graft
):
    described = {"images": [tiny.image(1, (90, 40))], "description": "Blocks of colour.", "answer": "red"}
    rows = [described | {"question": question} for question in ("What?", "What else?", "Why?")]
    rows += [
        {"images": [tiny.image(2), tiny.image(1)], "question": "Both?", "answer": "no"},
        {"question": "?", "answer": "x"},
    ]
    rows += [{"images": [tiny.image(2)], "question": "One?", "answer": "yes"}]
    model, processor = tiny_families.graft_or_stock(model_type, options, is_graft, parts.conv_tower)
    torch.manual_seed(0)  # For the adapter's start.
    trainer = make_trainer(model, processor, tmp_path, rows, active_lora(), num_train_epochs=2, router_aux_loss_coef=0)
    assert trainer.data_collator.packs != model_type.startswith(tiny_families.WITHOUT_OUR_ATTENTION)
    everything = list(range(len(rows)))
    expected = stock_loss_and_gradients(trainer, everything)
    assert_same(loss_and_gradients(trainer, [everything]), expected)
    assert any(gradient.any() for name, gradient in expected[1].items() if "conv_gate" in name) == is_graft
    assert len(list(trainer.data_collator.cache.directory.glob("*.features"))) == 3
    trainer.model.activation_checkpointing_enable()
    assert_same(loss_and_gradients(trainer, [everything]), expected)
