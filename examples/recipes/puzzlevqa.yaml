# A short LoRA run of the default model, chosen on PuzzleVQA. It takes any records, with or without pools.
#   python examples/puzzlevqa.py PATH/TO/PuzzleVQA/data --output puzzles
#   vilamr train examples/recipes/puzzlevqa.yaml --dataset_name puzzles/train.jsonl
#   vilamr eval puzzles/test.jsonl --model outputs/puzzlevqa --output runs/puzzlevqa
output_dir: outputs/puzzlevqa
# 2,000 rows, over which the three rounds are spread: three passes over 650 rows. Scale it with your data.
max_steps: 500
per_device_train_batch_size: 4
learning_rate: 6e-4
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
save_steps: 100
save_total_limit: 2
