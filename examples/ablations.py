"""
The papers' ablations in miniature, on PuzzleVQA. After an interruption, the same command goes on.

    python examples/ablations.py PATH/TO/PuzzleVQA/data --workers 2
"""

import argparse
import dataclasses
import json
import logging
import multiprocessing
import shutil
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from ablation_table import PART_TAG, ablation_table
from fresh_puzzles import draw_fresh_puzzles
from peft import LoraConfig
from puzzlevqa import as_question, read_puzzles
from transformers import PreTrainedModel, ProcessorMixin, set_seed

import transformers_vilamr as vilamr
from transformers_vilamr.checkpoints.resuming import last_checkpoint
from transformers_vilamr.training.batches.feature_cache import FeatureCache


@dataclasses.dataclass(frozen=True)
class Variant:
    conv_tower: bool = True
    use_gate: bool = True
    num_prefix_tokens: int = 24
    reasoning_ratios: tuple[float, ...] = (0.4, 0.6, 0.8)


VARIANTS = {
    "full": Variant(),
    "no conv tower": Variant(conv_tower=False),
    "no gate": Variant(use_gate=False),
    "no prefix": Variant(num_prefix_tokens=0),
    "no curriculum": Variant(reasoning_ratios=(0.6, 0.6, 0.6)),  # As many rows of each pool, in no order.
}
# The paper's CoD* takes its descriptions from a stronger model. Here they are the puzzles' own captions.
STRATEGIES = {
    "CoT": "cot",
    "direct": "direct",
    "CoD": "cod",
    "CoD*": "cod",
    "CoD + CoT": "cod+cot",
    "CoD* + CoT": "cod+cot",
    "auto": "auto",
}
TOKEN_LIMITS = {"max_new_tokens": 160, "max_description_tokens": 128}


@dataclasses.dataclass(frozen=True)
class Study:
    data: Path
    output: Path
    steps: int
    fresh_per_kind: int
    graft_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def folder(self, variant: str, seed: int, strategy: str = "CoT") -> Path:
        return self.output / f"{variant} {seed}".replace(" ", "-") / strategy.replace(" ", "").replace("*", "-star")

    def questions(self) -> list[dict]:
        train, test = read_puzzles(self.data)
        parts = [(puzzle, "PuzzleVQA") for puzzle in test]
        for puzzle in draw_fresh_puzzles(train, self.fresh_per_kind):
            parts.append((puzzle, "Fresh, fine detail" if puzzle["is_fine"] else "Fresh"))
        return [
            as_question(puzzle) | {"description": puzzle["caption"], "tags": {PART_TAG: part}} for puzzle, part in parts
        ]

    def run(self, variant: str, seed: int, strategies: list[str]) -> None:
        """Tune one model, and score it with each strategy."""
        strategies = [name for name in strategies if not (self.folder(variant, seed, name) / "scores.json").exists()]
        if not strategies:
            return
        print(f"Starting '{variant}' with seed {seed}.", flush=True)
        training_folder = self.folder(variant, seed, "training")
        model, processor = self._tune(VARIANTS[variant], seed, training_folder)
        described = self.questions()
        for name in strategies:
            questions = described if "*" in name else [row | {"description": None} for row in described]
            folder = self.folder(variant, seed, name)
            vilamr.evaluate(model, processor, questions, STRATEGIES[name], output_dir=folder, **TOKEN_LIMITS)
        shutil.rmtree(training_folder)

    def _tune(self, variant: Variant, seed: int, folder: Path) -> tuple[PreTrainedModel, ProcessorMixin]:
        set_seed(seed)
        model, processor = vilamr.graft(
            **self.graft_options, use_gate=variant.use_gate, num_prefix_tokens=variant.num_prefix_tokens
        )
        share_tower_features(model, FeatureCache(self.output / "features", 20 * 10**9), variant.conv_tower)
        trainer = vilamr.ViLaMRTrainer(
            model,
            args=vilamr.ViLaMRTrainingConfig(
                output_dir=str(folder),
                reasoning_ratios=list(variant.reasoning_ratios),
                max_steps=self.steps,
                seed=seed,
                per_device_train_batch_size=4,
                learning_rate=6e-4,
                feature_cache_gb=0,
                logging_steps=50,
                save_steps=50,
                save_total_limit=1,
            ),
            train_dataset=training_rows(read_puzzles(self.data)[0]),
            processing_class=processor,
            peft_config=LoraConfig(r=16, lora_alpha=32),
        )
        trainer.train(resume_from_checkpoint=last_checkpoint(folder) is not None)
        return trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False), processor


def training_rows(puzzles: list[dict]) -> list[dict]:
    """Half of the puzzles teach CoT and half CoD + CoT, in the same words, so that neither is favoured."""
    rows = []
    for index, puzzle in enumerate(puzzles):
        caption, deduction = puzzle["caption"], puzzle["deduction"]
        reply = (
            {"description": caption, "rationale": deduction} if index % 2 else {"rationale": f"{caption} {deduction}"}
        )
        rows.append({"images": [puzzle["image"]], "description": caption, "pool": "understanding"})
        rows.append(as_question(puzzle) | reply | {"pool": "reasoning"})
    return rows


def share_tower_features(model: PreTrainedModel, cache: FeatureCache, with_conv_tower: bool) -> None:
    """All the variants have the same frozen towers, so each image passes through them once in the whole study."""
    run_towers, conv_channels = model.model.get_tower_features, model.model.conv_tower.hidden_size

    def features_of(view: torch.Tensor) -> torch.Tensor:
        view = view.to(model.dtype)
        key = xxhash.xxh3_128_hexdigest(view.cpu().contiguous().view(torch.uint8).numpy())
        if not (entry := cache.get(key)):
            with torch.autocast(view.device.type, enabled=False):  # The same in training as in generation.
                cache.put(key, entry := {"features": run_towers(view[None])})
        features = entry["features"].to(view.device, copy=True)
        if not with_conv_tower:
            features[..., -conv_channels:] = 0
        return features

    model.model.get_tower_features = lambda pixel_values: torch.cat([features_of(view) for view in pixel_values])


def claim_output(study: Study) -> None:
    settings = json.dumps(dataclasses.asdict(study) | {"output": None}, default=str)
    record = study.output / "study.json"
    if any(study.output.glob("*")) and not (record.exists() and record.read_text() == settings):
        raise SystemExit(f"'{study.output}' holds something other than this study. Choose another --output.")
    study.output.mkdir(parents=True, exist_ok=True)
    record.write_text(settings)


def plan(seeds: list[int]) -> list[tuple[str, int, list[str]]]:
    return [(name, seed, list(STRATEGIES) if name == "full" else ["CoT"]) for name in VARIANTS for seed in seeds]


def score_captions(folder: Path, questions: list[dict]) -> vilamr.ScoredRun:
    """A CoT reply opens with the caption. Scoring that alone tells what a model sees from how it reasons."""
    lines = (folder / "predictions.jsonl").read_text().splitlines()
    rows, openings = [], []
    for question, reply in zip(questions, map(json.loads, lines), strict=True):
        caption = question["description"]
        rows.append({"id": reply["id"], "question": "What is there?", "answer": caption, "tags": question["tags"]})
        openings.append({"id": reply["id"], "text": reply["text"][: len(caption)]})
    return vilamr.score(rows, openings)


def tables(study: Study, seeds: list[int]) -> str:
    questions = study.questions()
    answers = {name: {seed: study.folder(name, seed) for seed in seeds} for name in VARIANTS}
    captions = {name: {seed: score_captions(answers[name][seed], questions) for seed in seeds} for name in VARIANTS}
    strategies = {name: {seed: study.folder("full", seed, name) for seed in seeds} for name in STRATEGIES}
    runs = {"Answers": answers, "Captions": captions, "Strategy": strategies}
    return "\n\n".join(ablation_table(title, by_name) for title, by_name in runs.items())


def start_worker(threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Or after Ctrl-C a worker would go on to the next model.
    logging.disable(logging.WARNING)
    torch.set_num_threads(threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with PuzzleVQA's .json files and its images")
    parser.add_argument("--output", type=Path, default="outputs/ablations")
    parser.add_argument("--steps", type=int, default=150, help="of 4 rows, for each model")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--fresh-per-kind", type=int, default=48, help="puzzles to draw of each of five kinds")
    parser.add_argument("--workers", type=int, default=1, help="models to tune side by side; on a CPU, one a core")
    arguments = parser.parse_args()

    study = Study(arguments.data.resolve(), arguments.output, arguments.steps, arguments.fresh_per_kind)
    study.questions()  # A mistake in the arguments shows before the folder records them.
    claim_output(study)
    threads = max(torch.get_num_threads() // arguments.workers, 1)
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"), start_worker, [threads]) as pool:
        list(pool.map(study.run, *zip(*plan(arguments.seeds), strict=True)))
    print(tables(study, arguments.seeds))


if __name__ == "__main__":
    main()
