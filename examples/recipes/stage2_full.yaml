# Stage II as in the paper: the connector and the whole language model, in three rounds.
#   vilamr train examples/recipes/stage2_full.yaml --model_name_or_path outputs/stage1 --dataset_name train.jsonl
output_dir: outputs/stage2-full
reasoning_ratios: [0.4, 0.6, 0.8]
learning_rate: 5e-5
# The paper's batch is 64: divide the accumulation by the number of GPUs.
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
save_total_limit: 2
