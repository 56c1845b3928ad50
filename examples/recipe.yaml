# What the stages of the README's recipe share. An answer is right if its last number is the record's.
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
use_peft: true
dataset_name: examples/sums.jsonl
system_prompt: Answer briefly.
answer_pattern: (\d+)
eval_fraction: 0.2
max_length: 64
max_steps: 5
