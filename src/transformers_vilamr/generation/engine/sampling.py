"""Choosing tokens from logits, by the rules of a `GenerationConfig`."""

import random
from collections.abc import Sequence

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

from ..local import check_logits_are_numbers

_APPLIED = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens"}
_WITHOUT_EFFECT_ON_TOKENS = {
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "max_length",
    "max_new_tokens",
    "use_cache",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "transformers_version",
    "_from_model_config",
}


def is_supported(config: GenerationConfig) -> bool:
    """Whether `TokenChooser` applies every setting. Beams, for one, need Transformers' own `generate`."""
    defaults = GenerationConfig._get_default_generation_params()
    changed = {name for name, value in config.to_diff_dict().items() if value not in (None, defaults.get(name))}
    return changed <= _APPLIED | _WITHOUT_EFFECT_ON_TOKENS


class TokenChooser:
    """Each request draws from a generator of its own, so its sample does not depend on the rest of the batch."""

    def __init__(self, config: GenerationConfig) -> None:
        self._samples = bool(config.do_sample)
        self._suppressed = list(config.suppress_tokens or [])
        penalty = config.repetition_penalty
        self._penalty = None if penalty in (None, 1) else RepetitionPenaltyLogitsProcessor(float(penalty))
        self._warpers = LogitsProcessorList()
        if self._samples:
            top_k = GenerationConfig._get_default_generation_params()["top_k"] if config.top_k is None else config.top_k
            if config.temperature is not None:
                self._warpers.append(TemperatureLogitsWarper(float(config.temperature)))
            if top_k:
                self._warpers.append(TopKLogitsWarper(top_k))
            if config.top_p not in (None, 1):
                self._warpers.append(TopPLogitsWarper(config.top_p))
            if config.min_p is not None:
                self._warpers.append(MinPLogitsWarper(config.min_p))

    def choose(
        self, logits: torch.Tensor, histories: Sequence[list[int]], generators: Sequence[random.Random]
    ) -> list[int]:
        """A token for each request, from its row of `logits`, its ids so far and its generator."""
        if self._suppressed:
            logits = logits.index_fill(-1, torch.tensor(self._suppressed, device=logits.device), -torch.inf)
        if self._penalty:
            # One call for all requests, since each copy to a GPU waits for it. A repeated id is penalised only once.
            longest = max(map(len, histories))
            padded = np.array([ids + ids[-1:] * (longest - len(ids)) for ids in histories])
            logits = self._penalty(torch.from_numpy(padded).to(logits.device), logits.float())
        highest, tokens = logits.max(-1)  # On a CPU this is six times as fast as `argmax`.
        if self._samples:
            cumulative = self._warpers(None, logits.float()).softmax(-1).cumsum(-1)
            draws = cumulative.new_tensor([[1 - generator.random()] for generator in generators])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
        chosen = tokens.where(highest.isfinite(), -1).tolist()  # One transfer from the device tells both.
        check_logits_are_numbers(-1 not in chosen)
        return chosen
