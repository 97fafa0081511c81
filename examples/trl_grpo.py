"""
Tune a ViLaMR in TRL's own GRPOTrainer, with a reward for the right answer to questions that this script draws.

    python examples/trl_grpo.py [--model MODEL] [--output outputs/trl-grpo] [--steps 10]
"""

import argparse
import random
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from trl import GRPOConfig, GRPOTrainer

import transformers_vilamr as vilamr


def draw_example(rng: random.Random) -> dict:
    counts, right = rng.sample(range(3, 10), 4), rng.randrange(4)
    image = Image.new("RGB", (256, 256), "white")
    for cell in rng.sample(range(16), counts[right]):
        ImageDraw.Draw(image).circle((32 + cell % 4 * 64, 32 + cell // 4 * 64), 20, fill="navy")
    options = "".join(f"{letter}. {count}\n" for letter, count in zip("ABCD", counts, strict=True))
    return {
        "images": [image],
        "prompt": [{"role": "user", "content": f"How many dots are there?\n{options}Answer with the letter."}],
        "choices": [str(count) for count in counts],
        "answer": "ABCD"[right],
    }


def right_answer(completions: list, choices: list[list[str]], answer: list[str], **_: object) -> list[float]:
    """TRL passes the data set's other columns by name. A reply that names no option earns nothing."""
    return [
        float(vilamr.extract_choice(completion[-1]["content"], options) == letter)
        for completion, options, letter in zip(completions, choices, answer, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="A ViLaMR's folder or Hub id. By default, SmolVLM-256M is grafted.")
    parser.add_argument("--output", type=Path, default=Path("outputs/trl-grpo"))
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    if args.model is None:
        # An adapter names its base, so a fresh graft must be saved first.
        args.model = str(args.output.resolve() / "base")
        for part in vilamr.graft():
            part.save_pretrained(args.model)

    rng = random.Random(0)
    has_gpu = torch.cuda.is_available()
    trainer = GRPOTrainer(
        args.model,
        reward_funcs=right_answer,
        args=GRPOConfig(
            output_dir=str(args.output / "adapter"),
            max_steps=args.steps,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=16,
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not has_gpu,
            bf16=has_gpu and torch.cuda.is_bf16_supported(),
        ),
        train_dataset=Dataset.from_list([draw_example(rng) for _ in range(args.steps)]),
        peft_config=LoraConfig(),
    )
    trainer.train()
    trainer.save_model()
    print(f"Saved. After `import transformers_vilamr`, AutoModel and AutoProcessor load {trainer.args.output_dir}.")


if __name__ == "__main__":
    main()
