"""The back end for what the engine cannot run: Transformers' own `generate` on left-padded batches."""

import bisect
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size
from transformers import LogitsProcessorList

from ..chat.media_inputs import PreparedMedium
from ..chat.messages import Message, media_of
from ..errors import InputError
from ..runtime.devices import Tensors
from ..runtime.families import without_adapters
from ..runtime.image_features import as_encoder_output, encode_images, takes_encoded_images, to_model
from ..runtime.views import inference_view
from .local import BatchSize, LocalModel, NaNLogitsError, likeliest
from .requests import Completion, Request, RequestQueue
from .structure import SchemaMask

_DEFAULT_BATCH_SIZE = 16


def _checked(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if scores.isnan().any():
        raise NaNLogitsError
    return scores


def _images_of(request: Request) -> dict[str, tuple[PreparedMedium, Tensors]]:
    """This back end's context: the images that have been encoded for a request and its follow-ups, by digest."""
    if not isinstance(request.context, dict):
        request.context = {}
    return request.context


class PlainBackend:
    def __init__(self, local: LocalModel, batch_size: int | None = None) -> None:
        self.local, self.model = local, inference_view(local.model)
        self.batch_size = BatchSize(batch_size or _DEFAULT_BATCH_SIZE)

    def check(self, messages: list[Message], reserved_tokens: int) -> int:
        return self.local.check(messages, reserved_tokens)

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
            self.batch_size.halve(len(batch))
            queue.put_back(batch)
        else:
            for request, completion in zip(batch, completions, strict=True):
                if request.on_text:
                    request.on_text(completion.text)
                queue.complete(request, dataclasses.replace(completion, context=_images_of(request)))
                self.batch_size.count_finished()

    def _next_batch(self, queue: RequestQueue) -> list[Request]:
        batch: list[Request] = []
        while len(batch) < self.batch_size.current and (request := queue.pop()):
            if request.max_new_tokens == 0:
                queue.complete(request, self.local.completion([], None, _images_of(request)))
            elif batch and request.max_new_tokens != batch[0].max_new_tokens:
                queue.put_back([request])
                break
            else:
                batch.append(request)
        return batch

    def _generate(self, batch: list[Request]) -> list[Completion]:
        local, model = self.local, self.model
        inputs = self._inputs(batch)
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
                logits_processor=LogitsProcessorList([_checked, *local.logits_processors, self._schema_masks(batch)]),
            )

        logprobs = None
        if config.output_logits:
            beams = getattr(output, "beam_indices", None)
            logprobs = model.compute_transition_scores(output.sequences, output.logits, beams, normalize_logits=True)
        completions = [
            self._completion(ids, None if logprobs is None else logprobs[row].tolist())
            for row, ids in enumerate(output.sequences[:, prompt_length:].tolist())
        ]
        for row, (request, completion) in enumerate(zip(batch, completions, strict=True)):
            completion.prompt_tokens = int(inputs["attention_mask"][row].sum())
            if request.top_logprobs:
                steps = range(completion.num_tokens)
                logits = torch.stack(
                    [output.logits[step][row if beams is None else beams[row, step]] for step in steps]
                )
                completion.top_logprobs = likeliest(logits, [request.top_logprobs] * len(steps))
        return completions

    def _schema_masks(self, batch: list[Request]) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        masks = [SchemaMask(one.schema, self.local.vocabulary) if one.schema else None for one in batch]

        def apply(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            beams = zip(masks, ids.chunk(len(batch)), scores.chunk(len(batch)), strict=True)
            return torch.cat([mask(its_ids, its) if mask else its for mask, its_ids, its in beams])

        return apply if any(masks) else lambda _, scores: scores

    def _inputs(self, batch: list[Request]) -> dict[str, Any]:
        encoder, model = self.local.encoder, self.model
        media = [media_of(request.messages) for request in batch]
        if not takes_encoded_images(model) or any(medium.kind == "audio" for row in media for medium in row):
            texts = [encoder.template.render(request.messages, add_generation_prompt=True) for request in batch]
            arguments = encoder.template.for_processor(texts) | encoder.media.processor_arguments(media)
            batch_feature = encoder.media.processor(**arguments, padding=True, padding_side="left", return_tensors="pt")
            return batch_feature.to(model.device, model.dtype)

        known = {digest: image for request in batch for digest, image in _images_of(request).items()}
        if new := {medium.digest: medium for row in media for medium in row if medium.digest not in known}:
            prepared = [encoder.media.prepare(medium) for medium in new.values()]
            with torch.no_grad():
                features = encode_images(without_adapters(model), [one.tensors for one in prepared])
            known |= dict(zip(new, zip(prepared, features, strict=True), strict=True))
        for request, row in zip(batch, media, strict=True):
            _images_of(request).update({medium.digest: known[medium.digest] for medium in row})
        chats = [encoder.prompt(request.messages, lambda medium: known[medium.digest][0]) for request in batch]
        inputs = to_model(encoder.padded(chats, "left"), model)
        if images := [known[medium.digest][1] for row in media for medium in row]:
            return inputs | {"mm_encoder_outputs": {"image": as_encoder_output(images, model.device)}}
        return inputs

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
