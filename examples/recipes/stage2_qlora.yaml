# Stage II with LoRA on 4-bit weights, meant for a 13B model on one 24 GB card. Needs `pip install ".[qlora]"`.
#   vilamr train examples/recipes/stage2_qlora.yaml --model_name_or_path outputs/stage1 --dataset_name train.jsonl
output_dir: outputs/stage2-qlora
reasoning_ratios: [0.4, 0.6, 0.8]
use_peft: true
load_in_4bit: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
learning_rate: 2e-4
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
save_total_limit: 2
