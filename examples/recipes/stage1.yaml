# Stage I: only the connector learns, from captions. Start from what `vilamr assemble` wrote.
#   vilamr train examples/recipes/stage1.yaml --model_name_or_path assembled --dataset_name captions.json
output_dir: outputs/stage1
freeze_language_model: true
plain_captions: true
curriculum: false
learning_rate: 2e-3
# The paper's batch is 128: divide the accumulation by the number of GPUs.
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
