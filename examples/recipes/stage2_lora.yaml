# Stage II with LoRA. Without --model_name_or_path it tunes the default model.
#   vilamr train examples/recipes/stage2_lora.yaml --dataset_name train.jsonl
output_dir: outputs/stage2-lora
reasoning_ratios: [0.4, 0.6, 0.8]
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
per_device_train_batch_size: 4
save_steps: 100
save_total_limit: 2
