# xlatune classify examples/classify.yaml
# The tickets and their labels are model-written.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
dataset_name: examples/tickets.csv
eval_fraction: 0.25
output_dir: runs/tickets
per_device_train_batch_size: 6
num_train_epochs: 5
logging_steps: 6
