"""What would make a GPU wait or run out of memory. Only the stand-in device's own process collects these."""

import contextlib
import threading

import pytest
import torch
from transformers import AutoModel

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.generation.test_requests import request, start
from tests.stand_in.device import DEVICE, counting
from tests.training.runs import active_lora, loss_and_gradients, make_trainer, pooled_rows
from transformers_vilamr.building.named_model import load_on_device
from transformers_vilamr.chat.media_inputs import MediaProcessor
from transformers_vilamr.generation.engine.scheduler import Engine
from transformers_vilamr.training.recipes.run import run_recipe

pytestmark = pytest.mark.equivalence

MOST_WAITS_A_STEP = 2
SETTINGS = {
    "greedy": {},
    "penalty": {"repetition_penalty": 1.05},
    "sampling": {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.05},
    "auto": {"strategy": "auto", "confidence_threshold": 0.0},
}


def test_the_device_refuses_and_counts_what_cuda_does():
    values = torch.ones(256, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(256)
    with counting() as tally:
        torch.ones(1).to(DEVICE, non_blocking=True)
        doubled = values * 2
    assert (tally.waits.total(), tally.peak_bytes) == (0, doubled.nbytes)
    with counting() as tally:
        values.sum().item(), values.tolist(), values[values > 0], values[[0, 1]], torch.ones(1).to(DEVICE)
    assert tally.waits.total() == 5


@pytest.mark.parametrize(
    ("family", "setting", "rows"),
    [
        *(("qwen2_5_vl", setting, rows) for setting in SETTINGS for rows in (1, 64)),
        *(("qwen3_5", setting, rows) for setting, rows in [("greedy", 1), ("sampling", 8), ("auto", 8)]),
        ("gemma4", "sampling", 8),
    ],
)
def test_a_decoding_step_waits_for_the_host_at_most_twice(monkeypatch, family, setting, rows):
    model, processor = tiny_families.build(family)
    step, waits = Engine.step, []

    def counted_step(engine):
        only_decodes = len(engine.running) == rows and not engine.waiting
        with counting() as tally:
            outcomes = step(engine)
        waits.extend([tally.waits] * only_decodes)
        return outcomes

    monkeypatch.setattr(Engine, "step", counted_step)
    examples = [{"question": f"Which {'?' * (row % 3)}{row}", "choices": ["red", "green"]} for row in range(rows)]
    examples[0]["image"] = tiny.image()
    monkeypatch.setattr(Engine, "wants_requests", True)  # All join at once, so that the whole batch decodes together.
    marks = list(processor.tokenizer.added_tokens_decoder)  # So no reply ends early.
    options = {"strategy": "direct", "max_new_tokens": 4, "seed": 0, "suppress_tokens": marks}
    vilamr.generate(model.to(DEVICE), processor, examples, **options | SETTINGS[setting])
    print(f"Waits a step, {family}, {setting}, {rows} rows: {[one.total() for one in waits]}")
    assert len(waits) >= 2
    assert all(one.total() <= MOST_WAITS_A_STEP for one in waits), waits


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "qwen3_5"], ids=["full", "sliding", "recurrent"])
def test_the_memory_of_a_prefill_is_linear_in_its_tokens(family):
    model, processor = tiny_families.build(family)
    model.to(DEVICE).config.get_text_config().max_position_embeddings = 8192

    def peak_bytes(tokens):
        engine = start(model, processor)
        for text in [*(f"Why {row}?" for row in range(7)), "~" * tokens]:
            engine.submit(request(text, image=None))
        with counting() as tally:
            engine.step()
        assert max(one.num_cached for one in engine.running) > tokens and len(engine.running) == 8
        cache_bytes = sum(layer.nbytes for layer in engine.runner.cache.layers.values())
        print(f"Prefill, {family}, {tokens} tokens: {tally.peak_bytes:,} bytes, of which {cache_bytes:,} are the cache")
        return tally.peak_bytes - cache_bytes, tally.peak_bytes

    # A mask over the whole prompt would take nine times as much.
    assert all(long < 3.2 * short for short, long in zip(peak_bytes(1000), peak_bytes(3000), strict=True))


def test_images_are_prepared_off_the_thread_that_drives_the_device(assembled, monkeypatch):
    prepare, threads = MediaProcessor.prepare, []

    def noted(*args):
        threads.append(threading.current_thread())
        return prepare(*args)

    monkeypatch.setattr(MediaProcessor, "prepare", noted)
    examples = [{"image": tiny.image(seed), "question": "Why?"} for seed in range(3)]
    vilamr.generate(*assembled, examples, "direct", max_new_tokens=1)
    assert len(threads) == 3 and threading.main_thread() not in threads


def test_models_load_straight_onto_the_device(parts, checkpoint, tmp_path, monkeypatch):
    def refuse(model, *args, **kwargs):
        assert {weight.device for weight in model.parameters()} == {DEVICE}, "It was loaded elsewhere, and then moved."
        return model

    monkeypatch.setattr("transformers.PreTrainedModel.to", refuse)
    trainer = make_trainer(checkpoint, None, tmp_path / "adapter", peft_config=active_lora())
    trainer.save_model()
    tiny.image().save(tmp_path / "a.png")
    (tmp_path / "train.csv").write_text("image,question,answer\na.png,Why?,So.")
    (tmp_path / "recipe.yaml").write_text(f"dataset_name: {tmp_path}/train.csv\nmodel_name_or_path: {checkpoint}")
    models = [
        trainer.model,
        run_recipe(tmp_path / "recipe.yaml", ["--output_dir", str(tmp_path / "out")]).model,
        *(load_on_device(name)[0] for name in (checkpoint, tmp_path / "adapter")),
        *(vilamr.graft(donor, parts.conv_tower)[0] for donor in (parts.smolvlm, tiny_families.folder("qwen3_vl"))),
    ]
    assert {tensor.device for model in models for tensor in (*model.parameters(), *model.buffers())} == {DEVICE}
    assert load_on_device(checkpoint, device_map="cpu")[0].device.type == "cpu"


def test_a_pack_repeats_no_keys(assembled, tmp_path):
    trainer = make_trainer(*assembled, tmp_path, peft_config=active_lora())
    config = trainer.model.config.text_config
    loss_and_gradients(trainer, [[0, 4, 9, 1]])  # From here on the towers' features are cached.
    with counting() as tally:
        loss_and_gradients(trainer, [[0, 4, 9, 1]])
    assert {keys[1] for _, keys, _ in tally.attention} == {config.num_key_value_heads} != {config.num_attention_heads}
    assert {mask is None for *_, mask in tally.attention} == {True, False}  # Only the branches need one.


def test_float16_weights_train_in_bfloat16_with_no_copy_kept(assembled, checkpoint, tmp_path, monkeypatch):
    for check in ("transformers.training_args.is_torch_bf16_gpu_available", "accelerate.accelerator.is_bf16_available"):
        monkeypatch.setattr(check, lambda *_: True)
    model = AutoModel.from_pretrained(checkpoint, dtype=torch.float16, device_map=DEVICE)
    trainer = make_trainer(model, assembled[1], tmp_path, peft_config=active_lora(), bf16=True)
    trainer.accelerator.prepare(trainer.model)  # It turns autocast on.
    config = model.config.text_config
    mlp_shape = sorted([config.hidden_size, config.intermediate_size])

    def copies_kept_by_a_step():
        kept = []

        def note(tensor):
            kept.append(tensor.dtype == torch.bfloat16 and sorted(tensor.shape) == mlp_shape)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return loss_and_gradients(trainer, [[0, 4]]), sum(kept)

    ours, our_copies = copies_kept_by_a_step()
    monkeypatch.setattr("transformers_vilamr.training.precision.casting_weights_twice", contextlib.nullcontext)
    stock, stock_copies = copies_kept_by_a_step()
    assert (our_copies, stock_copies) == (0, 3 * config.num_hidden_layers)
    torch.testing.assert_close(ours, stock)
    assert model.dtype == torch.float16


def test_a_batch_without_images_sends_no_empty_tensor_to_the_activation(assembled, tmp_path):
    trainer, sizes = make_trainer(*assembled, tmp_path), []
    for module in trainer.model.model.connector.modules():
        if type(module).__module__ == "transformers.activations":
            module.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    loss_and_gradients(trainer, [[0], [len(pooled_rows()) - 1]])
    assert sizes and all(sizes)
