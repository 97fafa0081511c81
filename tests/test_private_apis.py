"""The private parts of other libraries that we rely on. A failure here says which one an upgrade has changed."""

import csv
import inspect
import io
import re
from pathlib import Path

import datasets
import openpyxl
import pytest
import torch
from transformers import Gemma4TextModel, GenerationConfig, GenerationMixin, PreTrainedModel, TrainingArguments
from transformers.training_args import _convert_str_dict
from trl import SFTTrainer

import transformers_vilamr as vilamr
from tests.data.tables import as_workbook
from transformers_vilamr.data.tables import sheets

SOURCES = {path: path.read_text() for path in Path(vilamr.__file__).parent.rglob("*.py")}
USED = [
    *("_attn_implementation", "_compiled_call_impl", "_convert_str_dict", "_fingerprint", "_from_model_config"),
    *("_get_control_tokens", "_get_default_generation_params", "_get_source", "_linear_pointwise", "_modules"),
    *("_no_split_modules", "_non_persistent_buffers_set", "_reorder_linear_weight", "_resolve_chat_template"),
    *(
        "_can_set_experts_implementation",
        "_VALID_DICT_FIELDS",
        "_forward_hooks",
        "_grouped_mm",
        "_forward_pre_hooks",
        "_python_dispatch",
        "_maybe_slice_kv_shared_inputs",
        "_version",
    ),
]


@pytest.mark.parametrize("name", USED)
def test_each_is_used_in_one_file(name):
    use = re.compile(rf'(?<!self)\.{name}\b|import {name}\b|_override\(\w+, "{name}"')
    assert len([path.name for path, source in SOURCES.items() if use.search(source)]) == 1


@pytest.mark.parametrize(
    "ours", [vilamr.ViLaMRTrainer, vilamr.ViLaMRForConditionalGeneration, vilamr.ViLaMRImageProcessor]
)
def test_a_private_method_that_we_override_takes_the_same_arguments(ours):
    def is_ours(cls):
        return cls.__module__.startswith("transformers_vilamr")

    theirs = {name: method for cls in reversed(ours.__mro__) if not is_ours(cls) for name, method in vars(cls).items()}
    overridden = {name for cls in filter(is_ours, ours.__mro__) for name in vars(cls) if re.match("_[a-z]", name)}
    overridden = {name for name in overridden & theirs.keys() if inspect.isfunction(theirs[name])}
    assert overridden
    for name in overridden:
        given, taken = (inspect.signature(method).parameters for method in (theirs[name], getattr(ours, name)))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
            assert list(given) == list(taken), name


@pytest.mark.parametrize(
    ("base", "names"),
    [
        (SFTTrainer, "_get_dataloader _get_train_sampler _run_epoch _save _save_checkpoint _save_rng_state"),
        (SFTTrainer, "_push_from_checkpoint"),
        (PreTrainedModel, "_can_set_experts_implementation _init_weights _upload_modified_files"),
        (Gemma4TextModel, "_maybe_slice_kv_shared_inputs"),
        (GenerationMixin, "_prepare_multimodal_encoder_kwargs_for_generation"),
    ],
)
def test_the_library_still_calls_the_hooks_that_we_override(base, names):
    source = "".join(inspect.getsource(inspect.getmodule(cls)) for cls in base.__mro__[:-1])
    assert [name for name in names.split() if f"self.{name}" not in source] == []


def test_a_model_reads_its_attention_from_the_config_and_names_its_blocks(assembled):
    decoder = assembled[0].get_decoder()
    assert type(decoder.layers[0]).__name__ in decoder._no_split_modules
    assert "_attn_implementation" in inspect.getsource(type(decoder.layers[0].self_attn).forward)
    assert decoder.config._attn_implementation == "sdpa"


def test_a_processor_gives_its_template_and_that_templates_control_tokens(assembled):
    processor = assembled[1]
    assert processor._resolve_chat_template(None) == processor.chat_template
    assert processor.tokenizer.eos_token in processor.tokenizer._get_control_tokens(processor.chat_template)


def test_generation_configs_have_defaults_and_remember_where_they_came_from():
    assert GenerationConfig._get_default_generation_params()["top_k"] == 50
    assert hasattr(GenerationConfig(_from_model_config=False, added=1), "added")
    assert not hasattr(GenerationConfig(_from_model_config=True, added=1), "added")


def test_training_arguments_convert_the_text_in_their_mappings():
    assert "lr_scheduler_kwargs" in TrainingArguments._VALID_DICT_FIELDS
    _convert_str_dict(settings := {"flag": "false", "count": "3"})
    assert settings == {"flag": False, "count": 3}


def test_a_module_keeps_its_parts_where_we_look_for_them():
    module = torch.nn.Sequential(layer := torch.nn.Linear(2, 2))
    module.register_buffer("scratch", torch.zeros(1), persistent=False)
    assert (module._modules, module._non_persistent_buffers_set) == ({"0": layer}, {"scratch"})
    assert vars(layer)["_parameters"]["weight"] is layer.weight
    assert module._compiled_call_impl is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This build of PyTorch has no oneDNN.")
def test_onednn_multiplies_by_a_packed_weight():
    weight, bias, inputs = torch.randn(8, 4), torch.randn(8), torch.randn(16, 4)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    outputs = torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
    torch.testing.assert_close(outputs, inputs @ weight.T + bias)


def test_a_data_sets_fingerprint_changes_with_its_rows():
    rows = datasets.Dataset.from_dict({"number": [1, 2]})
    changed = [rows.select([1]), rows.map(lambda _: {"number": 0}), rows.rename_column("number", "count")]
    assert len({dataset._fingerprint for dataset in [rows, *changed]}) == 4


def test_a_streamed_sheet_gives_its_xml():
    as_workbook([["question"]]).save(file := io.BytesIO())
    assert b"<sheetData>" in openpyxl.load_workbook(file, read_only=True).active._get_source().read()


def test_a_second_copy_of_the_csv_parser_has_a_limit_of_its_own():
    assert sheets.csv.field_size_limit() > csv.field_size_limit()
