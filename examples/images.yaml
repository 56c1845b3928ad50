# python examples/shapes.py && xlatune sft examples/images.yaml
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset_name: shapes/train.jsonl
eval_dataset_name: shapes/test.jsonl
output_dir: runs/shapes
use_peft: true
max_image_tokens: 64  # one tile, where the processor would make up to 17
max_length: 384
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 1.0e-3
warmup_steps: 5
