# LoRA of an 8B model on a TPU VM or slice. A Spot TPU loses at most 10 minutes of work.
model_name_or_path: Qwen/Qwen3-8B
dataset_name: gs://your-bucket/chats.jsonl
output_dir: gs://your-bucket/run
use_peft: true
max_length: 8192
per_device_train_batch_size: 1
save_minutes: 10
save_total_limit: 2
