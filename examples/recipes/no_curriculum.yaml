# LoRA in ordinary epochs: for data without pools, and as the paper's ablation for data with them.
#   vilamr train examples/recipes/no_curriculum.yaml --dataset_name train.jsonl
output_dir: outputs/no-curriculum
curriculum: false
num_train_epochs: 3
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
per_device_train_batch_size: 4
save_steps: 100
save_total_limit: 2
