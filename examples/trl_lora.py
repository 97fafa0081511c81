"""
Tune a ViLaMR with LoRA in TRL's own SFTTrainer. It learns to count dots in pictures that this script draws.

    python examples/trl_lora.py [--model MODEL] [--output outputs/trl-lora] [--steps 20]
"""

import argparse
import random
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw
from trl import SFTConfig, SFTTrainer

import transformers_vilamr as vilamr


def draw_example(rng: random.Random) -> dict:
    count = rng.randint(1, 6)
    image = Image.new("RGB", (256, 256), "white")
    for cell in rng.sample(range(16), count):
        ImageDraw.Draw(image).circle((32 + cell % 4 * 64, 32 + cell // 4 * 64), 20, fill="navy")
    # With a prompt and a completion, TRL puts the loss on the reply alone. With `messages`, it would not.
    return {
        "images": [image],
        "prompt": [{"role": "user", "content": "How many dots are there?"}],
        "completion": [{"role": "assistant", "content": f"I count {count}."}],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="A ViLaMR's folder or Hub id. By default, SmolVLM-256M is grafted.")
    parser.add_argument("--output", type=Path, default=Path("outputs/trl-lora"))
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    if args.model is None:
        # An adapter names its base, so a fresh graft must be saved first.
        args.model = str(args.output.resolve() / "base")
        for part in vilamr.graft():
            part.save_pretrained(args.model)

    rng = random.Random(0)
    has_gpu = torch.cuda.is_available()
    trainer = SFTTrainer(
        args.model,
        args=SFTConfig(
            output_dir=str(args.output / "adapter"),
            max_steps=args.steps,
            per_device_train_batch_size=4,
            learning_rate=5e-4,
            max_length=None,  # TRL's default of 1024 tokens can cut into an image.
            logging_steps=1,
            save_strategy="no",
            use_cpu=not has_gpu,
            bf16=has_gpu and torch.cuda.is_bf16_supported(),
        ),
        train_dataset=Dataset.from_list([draw_example(rng) for _ in range(4 * args.steps)]),
        peft_config=LoraConfig(),  # The language model and the connector. The towers stay frozen.
    )
    trainer.train()
    trainer.save_model()
    print(f"Saved. After `import transformers_vilamr`, AutoModel and AutoProcessor load {trainer.args.output_dir}.")


if __name__ == "__main__":
    main()
