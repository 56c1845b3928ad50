# LoRA of an 8B model on Kaggle's v5e-8. It saves and stops before the 9 hours are up.
model_name_or_path: Qwen/Qwen3-8B
dataset_name: examples/pirate.jsonl
output_dir: /kaggle/working/run
use_peft: true
max_length: 2048
per_device_train_batch_size: 1
max_minutes: 500
save_total_limit: 2
