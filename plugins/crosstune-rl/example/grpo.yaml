# Rewards the right sum. Three steps show the loop, and are too few to learn from.
trainer: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: sums.jsonl
reward_funcs: [final_number]
num_generations: 4
batch_size: 8
max_completion_length: 16
max_steps: 3
output_dir: out
lora_r: 8
