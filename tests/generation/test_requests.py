"""The engine as a server uses it: requests come and go one by one, each with its own settings."""

import dataclasses
import random
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models
from transformers import TokenizersBackend

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from transformers_vilamr.chat.media_inputs import MediaProcessor
from transformers_vilamr.errors import InputError
from transformers_vilamr.generation.backends import engine_for
from transformers_vilamr.generation.engine import sampling
from transformers_vilamr.generation.engine.runner import Runner
from transformers_vilamr.generation.local import LocalModel, NaNLogitsError
from transformers_vilamr.generation.requests import Request, Sampling

pytestmark = pytest.mark.equivalence


@pytest.fixture(params=["attention", "recurrent"])
def pair(request, device):
    model, processor = (
        request.getfixturevalue("assembled") if request.param == "attention" else tiny_families.build("qwen3_5")
    )
    return model.to(device), processor


def start(model, processor, prefix_bytes=0):
    return engine_for(LocalModel(model, processor, {}, None), prefix_bytes=prefix_bytes)


def request(text="Why?", image=0, seed=0, system=None, keep_context=False, **settings):
    messages = [{"role": "system", "content": [{"type": "text", "text": system}]}] * bool(system)
    messages += tiny.chat(text, *[] if image is None else [tiny.image(image)])
    return Request(messages, 10, list, "Row 1", seed, keep_context=keep_context, sampling=Sampling(**settings))


def finish(engine, *requests):
    """Each request's token ids or its error, also for those that were submitted earlier, by the request's id."""
    for one in requests:
        engine.submit(one)
    results = {}
    while engine.is_busy:
        results |= {id(one): getattr(result, "token_ids", result) for one, result in engine.step()}
    return results


def alone(pair, one):
    [result] = finish(start(*pair), dataclasses.replace(one)).values()
    return result


def count_fed(model):
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    return fed


def only_even(ids, scores):
    return scores.index_fill(1, torch.arange(1, scores.shape[1], 2, device=scores.device), -torch.inf)


def test_requests_with_their_own_settings_get_what_they_would_alone_whenever_they_join(pair):
    stop = pair[1].decode(alone(pair, request(image=3))[:4])
    requests = [
        request(),
        request(image=1, temperature=1.0, top_k=5, seed=1),
        request("And then?", None, repetition_penalty=1.5),
        request(image=2, logits_processors=(only_even,)),
        request(image=3, stop_strings=(stop,)),
        request("What?", temperature=0.7, top_p=0.9, seed=2),
    ]
    engine, results = start(*pair), {}
    for one in requests:
        engine.submit(one)
        results |= {id(one): result.token_ids for one, result in engine.step()}
    results |= finish(engine)
    assert [results[id(one)] for one in requests] == [alone(pair, one) for one in requests]
    assert len(results[id(requests[4])]) <= 4 and not any(token % 2 for token in results[id(requests[3])])


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_an_aborted_or_a_bad_request_changes_no_other_reply(pair, steps):
    def broken(ids, scores):
        raise KeyError("mine")

    good = [request(image=1), request(temperature=1.0, seed=5), request("Text?", None)]
    aborted, too_long = request(), request("word " * 3000)
    bad = [too_long, request(top_p=7.0, temperature=1.0), request(image=2, logits_processors=(broken,))]
    bad.append(request(image=4, logits_processors=(lambda ids, scores: scores * torch.nan,)))
    engine, results = start(*pair), {}
    for one in (aborted, *bad, *good):
        engine.submit(one)
    for _ in range(steps):
        results |= {id(one): result for one, result in engine.step()}
    engine.abort(aborted)
    results |= finish(engine)
    assert [results[id(one)] for one in good] == [alone(pair, one) for one in good]
    assert id(aborted) not in results
    errors = [results[id(one)] for one in bad]
    assert "prompt takes" in str(errors[0]) and "top_p" in str(errors[1])
    assert isinstance(errors[2], KeyError) and type(errors[3]) is InputError


def test_bad_settings_callbacks_and_images_fail_their_own_request(assembled, monkeypatch):
    def prepare(media, medium, prepare=MediaProcessor.prepare):
        return {}["mine"] if medium.size == (33, 33) else prepare(media, medium)

    monkeypatch.setattr(MediaProcessor, "prepare", prepare)
    refused = [
        request(repetition_penalty=-1.0),
        request(repetition_penalty=1e-30, temperature=1e-20),
        request(suppress_tokens=tuple(range(10_000))),
        dataclasses.replace(request(), max_new_tokens=-500),
    ]
    broken = [
        dataclasses.replace(request(), on_text=lambda _: {}["mine"]),
        dataclasses.replace(request(), messages=tiny.chat("Why?", tiny.image(0, (33, 33)))),
    ]
    results = finish(start(*assembled), *refused, good := request(), *broken)
    assert results[id(good)] == alone(assembled, good)
    assert [type(results[id(one)]) for one in (*refused, *broken)] == [InputError] * 4 + [KeyError] * 2


def test_extreme_settings_that_have_a_meaning_get_it(assembled):
    @dataclasses.dataclass  # That makes it unhashable.
    class Force:
        token: int

        def __call__(self, ids, scores):
            return scores.index_fill(1, torch.tensor([self.token], device=scores.device), torch.inf)

    greedy = alone(assembled, request())
    assert alone(assembled, request(temperature=1e-45)) == greedy
    assert alone(assembled, request(suppress_tokens=(10**6, -1))) == greedy
    for temperature in (0.0, 0.5):
        assert alone(assembled, request(logits_processors=(Force(50),), temperature=temperature)) == [50] * 10


@pytest.mark.parametrize("max_new_tokens", [0, 10])
def test_a_request_whose_activations_overflow_leaves_nothing_behind(pair, max_new_tokens):
    [token] = pair[1].tokenizer.encode("~", add_special_tokens=False)
    good = [request("Why?", None), request("Who?", None)]
    expected = [alone(pair, one) for one in good]
    hook = (
        pair[0]
        .get_input_embeddings()
        .register_forward_hook(
            lambda _, args, output: output.masked_fill((args[0] == token)[..., None] & (args[0].numel() > 9), torch.nan)
        )
    )
    bad = dataclasses.replace(request("Why? And why so? ~", None, keep_context=True), max_new_tokens=max_new_tokens)
    engine = start(*pair, prefix_bytes=1e9)
    hook.remove()
    results = finish(engine, bad, request("Where? And why so? ~", None)) | finish(engine, *good)
    assert isinstance(results[id(bad)], NaNLogitsError) and [results[id(one)] for one in good] == expected


def test_a_lone_request_gets_the_memory_of_the_prefixes_before_it_fails(assembled, monkeypatch):
    expected, step = alone(assembled, request(image=1)), Runner.step
    finish(engine := start(*assembled, prefix_bytes=1e9), request(keep_context=True))

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(Runner, "step", lambda *args: (run_out if engine._prefixes._kept else step)(*args))
    assert list(finish(engine, request(image=1)).values()) == [expected]
    monkeypatch.setattr(Runner, "step", run_out)
    assert [type(error) for error in finish(engine, request()).values()] == [torch.OutOfMemoryError]


def test_running_out_of_memory_after_a_draw_changes_no_sample(pair, monkeypatch):
    requests = [request(image=seed, seed=seed, temperature=1.0 + seed) for seed in range(2)]
    expected, calls, draw = [alone(pair, one) for one in requests], iter(range(1000)), sampling._draw

    def run_out_once(*args):
        tokens = draw(*args)
        if next(calls) == 6:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return tokens

    monkeypatch.setattr(sampling, "_draw", run_out_once)
    results = finish(start(*pair), *requests)
    assert [results[id(one)] for one in requests] == expected


def test_any_order_of_requests_aborts_and_memory_errors_gives_the_lone_replies_and_leaks_nothing(pair, monkeypatch):
    rng, step, lone = random.Random(1), Runner.step, start(*pair)
    kinds = [
        dataclasses.replace(request(text, image, temperature=temperature), max_new_tokens=4)
        for text, image in [("Why?", 0), ("Why not?", 0), ("Why?", 1), ("Why? " * 30, None)]
        for temperature in (0.0, 1.0)
    ]
    expected = [finish(lone, one)[id(one)] for one in kinds]

    def step_or_run_out(runner, running):
        logits = step(runner, running)
        if len(running) > 1 and rng.random() < 0.1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return logits

    monkeypatch.setattr(Runner, "step", step_or_run_out)
    engine, pending, sent = start(*pair, prefix_bytes=rng.choice([1e5, 1e9])), {}, []
    while len(sent) < 30 or engine.is_busy:
        for kind in rng.choices(range(len(kinds)), k=rng.randrange(3) * (len(sent) < 30)):
            engine.submit(one := dataclasses.replace(kinds[kind], keep_context=rng.random() < 0.3))
            pending[id(one)] = one, expected[kind]
            sent.append(weakref.ref(one))
        if pending and rng.random() < 0.2:
            engine.abort(pending.pop(rng.choice(list(pending)))[0])
        assert all(result.token_ids == pending.pop(id(done))[1] for done, result in engine.step())
    assert not pending and not any(request() for request in sent[:-1])


def test_a_stop_string_is_found_among_tokens_of_single_bytes(assembled):
    """Llama's decoder garbles a whole run of such tokens if it starts in the middle of a character."""
    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    script, engine = iter("猫猫\n猫".encode()), start(*assembled)

    def follow_script(ids, scores):
        return scores.index_fill(1, torch.tensor([next(script)], device=scores.device), 1e4)

    engine.submit(request(stop_strings=("\n",), logits_processors=(follow_script,)))
    engine.local.encoder.tokenizer = TokenizersBackend(tokenizer_object=backend)
    assert [bytes(ids).decode() for ids in finish(engine).values()] == ["猫猫\n"]


def test_a_long_request_does_not_switch_the_others_to_longropes_long_frequencies(parts, tmp_path, device):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 80, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [50.0] * 4}
    folder = tiny.language_model(tmp_path, "llama", head_dim=8, rope_parameters=rope)
    model, processor = vilamr.assemble(folder, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    pair, requests = (model.to(device), processor), [request(keep_context=True), request("Why? " * 60), request("Who?")]
    results = finish(start(*pair, prefix_bytes=1e9), *requests)
    assert [results[id(one)] for one in requests] == [alone(pair, one) for one in requests]


@pytest.mark.parametrize("image", [0, None])
def test_samples_of_one_prompt_share_its_prefill(pair, image):
    samples = [request("A rather long question? " * 3, image, seed, temperature=1.0) for seed in range(5)]
    expected, fed = [alone(pair, one) for one in samples], count_fed(pair[0])
    results = finish(start(*pair), *samples)
    assert [results[id(one)] for one in samples] == expected and len(set(map(tuple, expected))) > 1
    assert sum(fed) == fed[0] + sum(map(len, expected)) - 1


def test_a_description_and_an_images_prefix_serve_later_requests_with_the_same_settings(pair):
    fed, engine = count_fed(pair[0]), start(*pair, prefix_bytes=1e9)

    def tokens_fed(one):
        expected = alone(pair, one)
        fed.clear()
        assert list(finish(engine, one).values()) == [expected]
        return fed[0] if fed else 0

    whole = tokens_fed(request("Describe.", keep_context=True))
    assert tokens_fed(request("Describe.", keep_context=True)) == 0
    assert 0 < tokens_fed(request("Describe.", temperature=1.0)) < whole
    assert 0 < tokens_fed(request("Describe!")) < whole
    assert tokens_fed(request("Describe.", image=1)) == whole < tokens_fed(request("Describe.", system="Be brief."))


def test_decoding_allocates_no_cache_and_has_few_shapes(pair, monkeypatch):
    seen, decode = set(), Runner._decode

    def note(runner, inputs, key_length):
        seen.add((key_length, tuple(layer.data_ptr() for layer in runner.cache.layers.values())))
        return decode(runner, inputs, key_length)

    monkeypatch.setattr(Runner, "_decode", note)
    engine = start(*pair)
    endless = request(suppress_tokens=tuple(engine.local.config.eos_token_id))
    [ids] = finish(engine, dataclasses.replace(endless, max_new_tokens=40)).values()
    assert len(ids) == 40 and len(seen) <= 3 and len({addresses for _, addresses in seen}) == 1


def test_prefixes_stay_within_their_budget(assembled):
    (engine := start(*assembled)).submit(request(keep_context=True))
    [size] = [result.context.nbytes for _ in range(10) for _, result in engine.step()]
    fed, engine = count_fed(assembled[0]), start(*assembled, prefix_bytes=2.5 * size)
    for image, is_kept in [(0, False), (1, False), (0, True), (2, False), (0, True), (1, False)]:
        fed.clear()
        finish(engine, request(image=image, keep_context=True))
        assert (not fed) == is_kept


@pytest.mark.parametrize("prefix_bytes", [0, 1e9])
def test_nothing_that_is_kept_outlives_a_change_of_the_weights(assembled, prefix_bytes):
    model, processor = get_peft_model(assembled[0], LoraConfig(init_lora_weights=False)), assembled[1]
    engine, replies = start(model, processor, prefix_bytes), []

    def ask():
        replies.append(*finish(engine, request(keep_context=True)).values())
        assert replies[-1] == alone((model, processor), request())

    ask()
    with model.disable_adapter():
        ask()
    model.get_decoder().layers[0].mlp.down_proj.base_layer.weight.data.mul_(-2)
    ask()
    with torch.no_grad():
        model.get_decoder().layers[1].mlp.down_proj.base_layer.weight[1:].mul_(-2)
    ask()
    model.get_output_embeddings().weight.data[replies[-1][0]] *= -1
    ask()
    model.add_adapter("other", LoraConfig(init_lora_weights=False))
    model.set_adapter("other")
    ask()
    assert len(set(map(tuple, replies))) == 6
    model.merge_adapter()
    ask()
    model.to(torch.bfloat16)
    ask()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["engine", "plain"])
def test_generate_takes_logits_processors(assembled, options):
    [word] = assembled[1].tokenizer.encode(" square")
    force = [lambda ids, scores: scores.index_fill(1, torch.tensor([word], device=scores.device), 1e4)]
    [reply] = vilamr.generate(*assembled, [{"question": "Why?"}], max_new_tokens=3, logits_processor=force, **options)
    assert reply.text == "square square square"
