# Prefers direct answers. Needs: pip install ./plugins/crosstune-preference
trainer: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/pairs.jsonl
output_dir: runs/dpo
lora_r: 16  # The reference is then the same model with its adapter off.
beta: 0.1
learning_rate: 5e-5
