"""The engine as a server uses it: requests come and go one by one, each with its own settings."""

import dataclasses

import pytest
import torch
from peft import LoraConfig, get_peft_model

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from transformers_vilamr.generation.backends import engine_for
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


def request(text="Why?", image=0, seed=0, system=None, keep_context=False, **sampling):
    messages = [{"role": "system", "content": [{"type": "text", "text": system}]}] * bool(system)
    messages += tiny.chat(text, *[] if image is None else [tiny.image(image)])
    return Request(messages, 10, list, "Row 1", seed, keep_context=keep_context, sampling=Sampling(**sampling))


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
    assert isinstance(errors[2], KeyError) and isinstance(errors[3], NaNLogitsError)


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


def test_prefixes_stay_within_their_budget(assembled):
    (engine := start(*assembled)).submit(request(keep_context=True))
    [size] = [result.context.nbytes for _ in range(10) for _, result in engine.step()]
    fed, engine = count_fed(assembled[0]), start(*assembled, prefix_bytes=2.5 * size)
    for image, is_kept in [(0, False), (1, False), (0, True), (2, False), (0, True), (1, False)]:
        fed.clear()
        finish(engine, request(image=image, keep_context=True))
        assert (not fed) == is_kept


def test_nothing_that_is_kept_outlives_a_change_of_the_weights(assembled):
    model, processor = get_peft_model(assembled[0], LoraConfig(init_lora_weights=False)), assembled[1]
    engine, replies = start(model, processor, prefix_bytes=1e9), []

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
    assert len(set(map(tuple, replies))) == 4


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["engine", "plain"])
def test_generate_takes_logits_processors(assembled, options):
    [word] = assembled[1].tokenizer.encode(" square")
    force = [lambda ids, scores: scores.index_fill(1, torch.tensor([word], device=scores.device), 1e4)]
    [reply] = vilamr.generate(*assembled, [{"question": "Why?"}], max_new_tokens=3, logits_processor=force, **options)
    assert reply.text == "square square square"
