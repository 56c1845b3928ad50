# QLoRA on every GPU there is, such as one T4 or Kaggle's pair.
model_name_or_path: Qwen/Qwen3-4B-Instruct-2507
dataset_name: examples/pirate.jsonl
output_dir: runs/gpu
use_peft: true
load_in_4bit: true
max_length: 1024
per_device_train_batch_size: 4
save_minutes: 10
save_total_limit: 2
