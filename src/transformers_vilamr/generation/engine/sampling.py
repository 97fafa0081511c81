"""Choosing each request's next token from its logits, on the device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ...errors import InputError, blaming_input
from ...runtime.devices import upload
from ..local import NaNLogitsError, likeliest
from ..requests import Alternatives, Sampling
lazy from .request import RunningRequest

_APPLIED = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"}
_APPLIED |= {"stop_strings", "eos_token_id", "compile_config", "disable_compile"}
_WITHOUT_EFFECT_ON_TOKENS = {"bos_token_id", "pad_token_id", "max_length", "max_new_tokens", "use_cache"}
_WITHOUT_EFFECT_ON_TOKENS |= {"cache_implementation", "output_attentions", "output_hidden_states"}
_WITHOUT_EFFECT_ON_TOKENS |= {"transformers_version", "_from_model_config"}
# Within these, a score over a temperature stays finite. Past them, the probabilities no longer change.
_HIGHEST_SCORE, _LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 1e15, 1e-20, 1e20


class Choice(NamedTuple):
    token: int
    logprob: float  # Under the model's own distribution, if any request of the step asked for it.
    alternatives: Alternatives = ()


def sampling_of(config: GenerationConfig) -> Sampling | None:
    """None if it has a setting that the engine lacks. Beams, for one, need Transformers' own `generate`."""
    defaults = GenerationConfig._get_default_generation_params()
    changed = {name for name, value in config.to_diff_dict().items() if value not in (None, defaults.get(name))}
    if not changed <= _APPLIED | _WITHOUT_EFFECT_ON_TOKENS:
        return None
    return Sampling(
        temperature=float(1 if config.temperature is None else config.temperature) if config.do_sample else 0.0,
        top_k=defaults["top_k"] if config.top_k is None else config.top_k,
        top_p=1.0 if config.top_p is None else config.top_p,
        min_p=config.min_p or 0.0,
        repetition_penalty=float(config.repetition_penalty or 1),
        suppress_tokens=tuple(config.suppress_tokens or ()),
        stop_strings=tuple(
            [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or ()
        ),
    )


def check_sampling(sampling: Sampling) -> None:
    """Transformers' classes refuse the values that they cannot take. In a step, that would fail the whole batch."""
    with blaming_input("Its sampling settings cannot be used"):
        TemperatureLogitsWarper(float(sampling.temperature or 1))
        RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
        _warpers(1, sampling.top_k, sampling.top_p, sampling.min_p)


@functools.lru_cache(maxsize=64)
def _warpers(temperature: float, top_k: int, top_p: float, min_p: float) -> LogitsProcessorList:
    warpers = [TemperatureLogitsWarper(float(min(max(temperature, _LOWEST_TEMPERATURE), _HIGHEST_TEMPERATURE)))]
    warpers += [TopKLogitsWarper(top_k)] if top_k else []
    warpers += [TopPLogitsWarper(top_p)] if top_p != 1 else []
    return LogitsProcessorList([*warpers, MinPLogitsWarper(min_p)] if min_p else warpers)


def choose(logits: torch.Tensor, running: Sequence[RunningRequest]) -> list[Choice | Exception]:
    """Requests with the same settings are handled together, and one transfer brings back all the results."""
    groups: dict[object, list[int]] = {}
    for row, one in enumerate(running):
        # A logits processor need not be hashable.
        groups.setdefault(id(one.sampling) if one.sampling.logits_processors else one.sampling, []).append(row)
    errors: dict[int, Exception] = {}
    tokens = logits.new_empty(len(running), dtype=torch.long)
    for rows in groups.values():
        sampling = running[rows[0]].sampling
        index = slice(None) if len(groups) == 1 else upload(rows, logits.device)
        scores = _penalised(logits[index], sampling, [running[row].ids for row in rows])
        for place, row in enumerate(rows if sampling.logits_processors else ()):
            try:
                ids = upload([running[row].ids], logits.device)
                scores[place] = LogitsProcessorList(sampling.logits_processors)(ids, scores[place, None])[0]
            except Exception as error:  # It is the user's code, and fails its own request alone.
                errors[row] = error
        if sampling.logits_processors:
            scores.clamp_(max=_HIGHEST_SCORE)  # One may force a token with an infinite score.
        highest, chosen = scores.max(-1)  # On a CPU this is six times as fast as `argmax`.
        if sampling.temperature:
            chosen = _draw(scores, sampling, [running[row] for row in rows])
        tokens[index] = chosen.where(highest.isfinite(), -1)

    logprobs, vocabulary = torch.zeros_like(tokens), logits.shape[-1]
    if any(one.request.needs_logprobs for one in running):
        logprobs = logits.float().log_softmax(-1).gather(1, tokens.clamp(0, vocabulary - 1)[:, None])[:, 0]
    results = torch.stack([tokens.float(), logprobs.float()], dim=1).tolist()
    top = likeliest(logits, [one.request.top_logprobs for one in running])
    return [
        errors.get(row)
        or (Choice(int(token), logprob, top[row]) if 0 <= token < vocabulary else _no_choice(logits[row]))
        for row, (token, logprob) in enumerate(results)
    ]


def _no_choice(logits: torch.Tensor) -> InputError:
    if not logits.max().isfinite():
        return NaNLogitsError()
    return InputError("its logits processors or sampling settings leave no token with a finite score.")


def _penalised(scores: torch.Tensor, sampling: Sampling, histories: list[list[int]]) -> torch.Tensor:
    if sampling.repetition_penalty != 1:
        longest = max(map(len, histories))
        padded = np.array([ids + ids[-1:] * (longest - len(ids)) for ids in histories])  # A repeat counts only once.
        scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(
            upload(padded, scores.device), scores.float()
        )
    if sampling.suppress_tokens and (suppressed := _in_vocabulary(sampling.suppress_tokens, scores.shape[-1])):
        scores = scores.index_fill(-1, upload(suppressed, scores.device), -torch.inf)
    return scores.to(torch.float32, copy=True) if sampling.logits_processors else scores


@functools.lru_cache(maxsize=64)
def _in_vocabulary(tokens: tuple[int, ...], size: int) -> list[int]:
    """Transformers ignores the others. As an index, one of them would end a GPU's work for good."""
    return [token for token in tokens if 0 <= token < size]


def _draw(scores: torch.Tensor, sampling: Sampling, running: Sequence[RunningRequest]) -> torch.Tensor:
    """Each request has a generator of its own, so its sample does not depend on the rest of the batch."""
    warpers = _warpers(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    cumulative = warpers(None, scores.float()).softmax(-1).cumsum(-1)
    draws = upload([[one.draw] for one in running], scores.device)
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
