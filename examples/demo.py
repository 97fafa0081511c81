"""Draw puzzles, show a Chain-of-Description answer, tune three rounds with LoRA, and compare on unseen puzzles."""

import time

from drawn_puzzles import draw_puzzles
from peft import LoraConfig
from transformers import AutoModel, AutoProcessor, PreTrainedModel, ProcessorMixin

import transformers_vilamr as vilamr
from transformers_vilamr.cli import quiet_libraries
from transformers_vilamr.runtime.devices import default_device

OUTPUT = "outputs/demo"
TRAIN_PUZZLES, TEST_PUZZLES, ROUND_SIZE = 72, 40, 120


def accuracy(model: PreTrainedModel, processor: ProcessorMixin, questions: list[dict], strategy: str) -> float:
    replies = vilamr.generate(model.to(default_device()), processor, questions, strategy, max_new_tokens=64)
    print(f"A reply: {replies[0].text!r} (the right answer is {questions[0]['answer']})")
    return sum(reply.choice == row["answer"] for reply, row in zip(replies, questions, strict=True)) / len(questions)


def main() -> None:
    start = time.monotonic()
    quiet_libraries()
    puzzles = draw_puzzles(TEST_PUZZLES + TRAIN_PUZZLES)
    test, train = [puzzle.questions[0] for puzzle in puzzles[:TEST_PUZZLES]], puzzles[TEST_PUZZLES:]
    model, processor = vilamr.graft()

    print("\n1. The default model describes a puzzle before it sees the question.")
    [reply] = vilamr.generate(
        model.to(default_device()), processor, test[:1], strategy="cod", max_description_tokens=96
    )
    print(
        f"Description: {reply.description}\nQuestion: {test[0]['question']} {test[0]['choices']}\nReply: {reply.text}"
    )

    print(f"\n2. It answers {len(test)} puzzles.")
    before = accuracy(model, processor, test, "direct")

    print(f"\n3. It is tuned on {len(train)} other puzzles, in rounds that move from describing to reasoning.")
    rows = [puzzle.caption | {"pool": "understanding"} for puzzle in train]
    rows += [puzzle.questions[0] | {"pool": "reasoning"} for puzzle in train]
    trainer = vilamr.ViLaMRTrainer(
        model,
        args=vilamr.ViLaMRTrainingConfig(
            output_dir=OUTPUT,
            reasoning_ratios=[0.4, 0.6, 0.8],
            round_size=ROUND_SIZE,
            per_device_train_batch_size=2,
            learning_rate=8e-4,
            logging_steps=20,
            disable_tqdm=False,
        ),
        train_dataset=vilamr.load_examples(rows),
        processing_class=processor,
        peft_config=LoraConfig(r=16, lora_alpha=32),
    )
    trainer.train()
    trainer.save_model()

    print(f"\n4. The tuned model is loaded from {OUTPUT}, and answers the same {len(test)} puzzles.")
    after = accuracy(AutoModel.from_pretrained(OUTPUT), AutoProcessor.from_pretrained(OUTPUT), test, "cot")
    print(f"\nAccuracy on unseen puzzles: {before:.0%} before, {after:.0%} after. Chance is 25%.")
    print(f"Took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
