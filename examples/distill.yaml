# xlatune distill examples/distill.yaml
# The student answers the prompts, and learns what the teacher would have written at each token.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
use_peft: true
dataset_name: examples/sums.jsonl
system_prompt: Answer briefly.
eval_fraction: 0.2
output_dir: runs/student
answer_pattern: (\d+)
max_completion_length: 16
per_device_train_batch_size: 16
max_steps: 10
logging_steps: 1
