"""A lone request's compiled step. Dynamo traces it for real, and its graph runs without the slow C++ build."""

import functools
import types

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import CompileConfig

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from transformers_vilamr.generation.engine import runner

ROWS = [{"image": tiny.image(), "question": "Why?"}]
LIMITS = {"max_new_tokens": 6, "max_description_tokens": 40}


def compile_with(monkeypatch, backend):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_long_job_compiles_each_kind_of_layer_once_and_gives_the_same_replies(family, monkeypatch):
    model, processor = tiny_families.build(family)
    model, graphs = (
        get_peft_model(model, LoraConfig(target_modules=".*language_model.*up_proj", init_lora_weights=False)),
        [],
    )
    compile_with(monkeypatch, lambda graph, _: graphs.append(graph) or graph.forward)
    expected = vilamr.generate(model, processor, ROWS, **LIMITS)
    monkeypatch.setattr(runner, "STEPS_BEFORE_COMPILING", 3)
    assert vilamr.generate(model, processor, ROWS, disable_compile=True, **LIMITS) == expected and not graphs
    assert vilamr.generate(model, processor, ROWS, **LIMITS) == expected and len(graphs) == 2
    # Otherwise the step would read the weights in 32 bits.
    assert all(node.target is not torch.nn.functional.linear for graph in graphs for node in graph.graph.nodes)


def test_compiled_layers_keep_the_adapters_precision_and_the_callers_forward(assembled, monkeypatch):
    config = LoraConfig(target_modules=".*language_model.*up_proj", init_lora_weights=False)
    model = get_peft_model(assembled[0], config).bfloat16().float()  # So that the weights are read as 16 bits.
    layers, logits = model.get_decoder().layers, []
    layers[0].mlp.down_proj.forward = types.MethodType(lambda self, x: -x @ self.weight.T, layers[0].mlp.down_proj)
    layers[1].forward = types.MethodType(lambda self, *a, **k: -type(self).forward(self, *a, **k), layers[1])
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    options = {"max_new_tokens": 2, "logits_processor": [lambda _, scores: logits.append(scores.clone()) or scores]}
    vilamr.generate(model, assembled[1], ROWS, "direct", **options)
    vilamr.generate(model, assembled[1], ROWS, "direct", compile_config=CompileConfig(), **options)
    torch.testing.assert_close(logits[3], logits[1], atol=1e-5, rtol=1e-5)


def test_without_a_compiler_the_replies_are_the_same(monkeypatch):
    model, processor = tiny_families.build("qwen3_5")
    graphs = []

    def fail_after_the_recurrent_layer(graph, _):
        graphs.append(graph)
        if len(graphs) == 2:
            raise OSError("g++ is missing")
        return graph.forward

    compile_with(monkeypatch, fail_after_the_recurrent_layer)
    expected = vilamr.generate(model, processor, ROWS, **LIMITS)
    assert vilamr.generate(model, processor, ROWS, compile_config=CompileConfig(), **LIMITS) == expected
    assert len(graphs) == 2


@pytest.mark.equivalence
@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU.")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma4"])
def test_cuda_graphs_give_the_same_replies(family, monkeypatch):
    model, processor = tiny_families.build(family)
    expected, replays = vilamr.generate(model.cuda(), processor, ROWS * 3, **LIMITS), []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    assert vilamr.generate(model, processor, ROWS * 3, compile_config=CompileConfig(), **LIMITS) == expected
    assert replays
