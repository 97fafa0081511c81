"""The back end for what the engine cannot run: Transformers' own `generate` on left-padded batches."""

import bisect
import copy
import dataclasses

import torch
from accelerate.utils.memory import should_reduce_batch_size
from transformers import LogitsProcessorList

from ..chat.messages import Message, media_of
from ..errors import InputError
from .local import LocalModel, NaNLogitsError, check_logits_are_numbers
from .requests import Completion, Request, RequestQueue

_DEFAULT_BATCH_SIZE = 16


def _checked(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    check_logits_are_numbers(not scores.isnan().any())
    return scores


class PlainBackend:
    def __init__(self, local: LocalModel, batch_size: int | None = None) -> None:
        self.local = local
        self.batch_size = batch_size or _DEFAULT_BATCH_SIZE

    def check(self, messages: list[Message], reserved_tokens: int) -> None:
        self.local.check(messages, reserved_tokens)

    def run(self, queue: RequestQueue) -> None:
        while batch := self._next_batch(queue):
            self._complete(batch, queue)

    def _complete(self, batch: list[Request], queue: RequestQueue) -> None:
        try:
            completions = self._generate(batch)
        except NaNLogitsError:
            raise
        except InputError as error:
            if len(batch) == 1:
                queue.fail(batch[0], error)
            else:  # Find out which request it is.
                for request in batch:
                    self._complete([request], queue)
        except RuntimeError as error:
            if len(batch) == 1 or not should_reduce_batch_size(error):
                raise
            self.batch_size = len(batch) // 2
            queue.put_back(batch)
        else:
            for request, completion in zip(batch, completions, strict=True):
                if request.on_text:
                    request.on_text(completion.text)
                queue.complete(request, completion)

    def _next_batch(self, queue: RequestQueue) -> list[Request]:
        batch: list[Request] = []
        while len(batch) < self.batch_size and (request := queue.pop()):
            if request.max_new_tokens == 0:
                queue.complete(request, self.local.completion([], None))
            elif batch and request.max_new_tokens != batch[0].max_new_tokens:
                queue.put_back([request])
                break
            else:
                batch.append(request)
        return batch

    def _generate(self, batch: list[Request]) -> list[Completion]:
        local, model = self.local, self.local.model
        template, media = local.encoder.template, local.encoder.media
        inputs = media.processor(
            **template.for_processor([template.render(one.messages, add_generation_prompt=True) for one in batch]),
            **media.processor_arguments([media_of(one.messages) for one in batch]),
            padding=True,
            padding_side="left",
            return_tensors="pt",
        ).to(model.device, model.dtype)
        prompt_length = inputs["input_ids"].shape[1]
        if len(batch) > 1 and local.room_for_reply(prompt_length, batch[0].max_new_tokens) < batch[0].max_new_tokens:
            # The context's end would cut the short rows off together with the longest.
            return [completion for request in batch for completion in self._generate([request])]

        config = copy.deepcopy(local.config)
        config.update(
            max_new_tokens=local.room_for_reply(prompt_length, batch[0].max_new_tokens),
            pad_token_id=local.encoder.tokenizer.pad_token_id,
            output_logits=any(request.needs_logprobs for request in batch),
            return_dict_in_generate=True,
        )
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            if config.do_sample:  # Seeding reaches every device, also those whose state is not put back.
                torch.manual_seed(batch[0].seed)
            # Under FSDP each rank holds the whole model here, and must not wait for the others' steps.
            output = model.generate(
                **inputs,
                generation_config=config,
                tokenizer=local.encoder.tokenizer,
                synced_gpus=False,
                logits_processor=LogitsProcessorList([_checked]),
            )

        logprobs = None
        if config.output_logits:
            beams = getattr(output, "beam_indices", None)
            logprobs = model.compute_transition_scores(output.sequences, output.logits, beams, normalize_logits=True)
        return [
            self._completion(ids, None if logprobs is None else logprobs[row].tolist())
            for row, ids in enumerate(output.sequences[:, prompt_length:].tolist())
        ]

    def _completion(self, ids: list[int], logprobs: list[float] | None) -> Completion:
        """Without the padding that follows a stop token or a stop string."""
        if not self._has_stopped(ids):
            return self.local.completion(ids, logprobs)
        end = bisect.bisect_left(range(len(ids)), True, key=lambda length: self._has_stopped(ids[:length]))
        return dataclasses.replace(self.local.completion(ids[:end], logprobs), finish_reason="stop")

    def _has_stopped(self, ids: list[int]) -> bool:
        config, text = self.local.config, self.local.encoder.tokenizer.decode(ids)
        stop_strings = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
        return any(token in config.eos_token_id for token in ids) or any(stop in text for stop in stop_strings)
