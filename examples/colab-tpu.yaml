# QLoRA on Colab's one TPU chip, with checkpoints on a mounted Drive.
model_name_or_path: Qwen/Qwen3-4B-Instruct-2507
dataset_name: examples/pirate.jsonl
output_dir: /content/drive/MyDrive/xlatune/run
use_peft: true
load_in_4bit: true
max_length: 2048
per_device_train_batch_size: 4
save_minutes: 10
save_total_limit: 2
