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

from ...runtime.devices import upload
from ..local import NaNLogitsError, likeliest
from ..requests import Alternatives, Sampling
lazy from .request import RunningRequest

_APPLIED = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"}
_APPLIED |= {"stop_strings", "eos_token_id", "compile_config", "disable_compile"}
_WITHOUT_EFFECT_ON_TOKENS = {"bos_token_id", "pad_token_id", "max_length", "max_new_tokens", "use_cache"}
_WITHOUT_EFFECT_ON_TOKENS |= {"cache_implementation", "output_attentions", "output_hidden_states"}
_WITHOUT_EFFECT_ON_TOKENS |= {"transformers_version", "_from_model_config"}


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


@functools.lru_cache(maxsize=64)
def warpers_of(temperature: float, top_k: int, top_p: float, min_p: float) -> LogitsProcessorList:
    """Each refuses a value that it cannot take."""
    warpers = [TemperatureLogitsWarper(float(temperature))]
    warpers += [TopKLogitsWarper(top_k)] if top_k else []
    warpers += [TopPLogitsWarper(top_p)] if top_p != 1 else []
    return LogitsProcessorList([*warpers, MinPLogitsWarper(min_p)] if min_p else warpers)


def choose(logits: torch.Tensor, running: Sequence[RunningRequest]) -> list[Choice | Exception]:
    """Requests with the same settings are handled together, and one transfer brings back all the results."""
    groups: dict[Sampling, list[int]] = {}
    for row, one in enumerate(running):
        groups.setdefault(one.sampling, []).append(row)
    errors: dict[int, Exception] = {}
    tokens = logits.new_empty(len(running), dtype=torch.long)
    for sampling, rows in groups.items():
        index = slice(None) if len(groups) == 1 else upload(rows, logits.device)
        scores = _penalised(logits[index], sampling, [running[row].ids for row in rows])
        for place, row in enumerate(rows if sampling.logits_processors else ()):
            try:
                ids = upload([running[row].ids], logits.device)
                scores[place] = LogitsProcessorList(sampling.logits_processors)(ids, scores[place, None])[0]
            except Exception as error:  # It is the user's code, and fails its own request alone.
                errors[row] = error
        highest, chosen = scores.max(-1)  # On a CPU this is six times as fast as `argmax`.
        if sampling.temperature:
            chosen = _draw(scores, sampling, [running[row] for row in rows])
        tokens[index] = chosen.where(highest.isfinite(), -1)

    logprobs = torch.zeros_like(tokens)
    if any(one.request.needs_logprobs for one in running):
        logprobs = logits.float().log_softmax(-1).gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    results = torch.stack([tokens.float(), logprobs.float()], dim=1).tolist()
    top = likeliest(logits, [one.request.top_logprobs for one in running])
    return [
        errors.get(row) or (Choice(int(token), logprob, top[row]) if token >= 0 else NaNLogitsError())
        for row, (token, logprob) in enumerate(results)
    ]


def _penalised(scores: torch.Tensor, sampling: Sampling, histories: list[list[int]]) -> torch.Tensor:
    if sampling.repetition_penalty != 1:
        longest = max(map(len, histories))
        padded = np.array([ids + ids[-1:] * (longest - len(ids)) for ids in histories])  # A repeat counts only once.
        scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(
            upload(padded, scores.device), scores.float()
        )
    if sampling.suppress_tokens:
        scores = scores.index_fill(-1, upload(sampling.suppress_tokens, scores.device), -torch.inf)
    return scores.to(torch.float32, copy=True) if sampling.logits_processors else scores


def _draw(scores: torch.Tensor, sampling: Sampling, running: Sequence[RunningRequest]) -> torch.Tensor:
    """Each request has a generator of its own, so its sample does not depend on the rest of the batch."""
    warpers = warpers_of(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    cumulative = warpers(None, scores.float()).softmax(-1).cumsum(-1)
    draws = upload([[1 - one.generator.random()] for one in running], scores.device)
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
