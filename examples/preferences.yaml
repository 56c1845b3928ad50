# xlatune dpo examples/preferences.yaml
# It goes on from the adapter of an SFT run in runs/sft, which is then the reference too.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
adapter_name_or_path: runs/sft
use_peft: true
dataset_name: examples/pirate-pairs.jsonl
eval_fraction: 0.25
output_dir: runs/dpo
max_length: 128
per_device_train_batch_size: 2
learning_rate: 1.0e-4
beta: 0.1
