# Prefers direct answers. The rows are model-written.
trainer: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: pairs.jsonl
output_dir: out
lora_r: 8
learning_rate: 5e-5
