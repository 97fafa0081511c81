"""
The paper's recipe in miniature, on drawn shapes: assemble three parts, align the connector, then tune in rounds.

    python examples/two_stages.py
"""

import argparse
import math
from pathlib import Path

from drawn_puzzles import draw_scenes
from peft import LoraConfig
from transformers import AutoModel, AutoProcessor, set_seed

import transformers_vilamr as vilamr
from transformers_vilamr.runtime.devices import default_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("outputs/two-stages"))
    parser.add_argument("--max-rows-per-image", type=int, default=4, help="1 draws the rows of Stage II independently")
    arguments = parser.parse_args()
    aligned, tuned = str(arguments.output / "stage1"), str(arguments.output / "stage2")
    scenes = draw_scenes(300)
    test, train = scenes[:100], scenes[100:]

    if not Path(aligned, "config.json").exists():
        set_seed(0)
        model, processor = vilamr.assemble(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "facebook/dinov2-small",
            "timm/convnext_tiny.fb_in22k_ft_in1k",
            spatial_merge_size=4,
            num_prefix_tokens=4,
            conv_feature_norm=True,
        )
        args = vilamr.ViLaMRTrainingConfig(
            aligned, freeze_language_model=True, plain_captions=True, num_train_epochs=6, learning_rate=1e-3
        )
        captions = [scene.caption for scene in train]
        trainer = vilamr.ViLaMRTrainer(model, args, train_dataset=captions, processing_class=processor)
        trainer.train()
        trainer.save_model()

    rows = [scene.caption | {"pool": "understanding"} for scene in train]
    rows += [question | {"pool": "reasoning"} for scene in train for question in scene.questions]
    args = vilamr.ViLaMRTrainingConfig(
        tuned,
        round_size=216,
        per_device_train_batch_size=6,
        learning_rate=1e-3,
        connector_learning_rate=1e-4,
        max_rows_per_image=arguments.max_rows_per_image,
    )
    trainer = vilamr.ViLaMRTrainer(aligned, args, train_dataset=rows, peft_config=LoraConfig(r=16, lora_alpha=32))
    trainer.train()
    trainer.save_model()

    model, processor = AutoModel.from_pretrained(tuned).to(default_device()), AutoProcessor.from_pretrained(tuned)
    questions = [question for scene in test for question in scene.questions]
    replies = vilamr.generate(model, processor, questions, max_new_tokens=64)
    marks = [reply.choice == question["answer"] for reply, question in zip(replies, questions, strict=True)]
    # The interval is over images, since the questions about one image are not independent.
    by_image = [sum(marks[start : start + 3]) / 3 for start in range(0, len(marks), 3)]
    accuracy = sum(by_image) / len(by_image)
    margin = 2 * math.sqrt(sum((score - accuracy) ** 2 for score in by_image) / (len(by_image) - 1) / len(by_image))
    chance = sum(1 / len(question["choices"]) for question in questions) / len(questions)
    print(f"{accuracy:.1%} ± {margin:.1%} on {len(marks)} questions about unseen images. Chance is {chance:.1%}.")


if __name__ == "__main__":
    main()
