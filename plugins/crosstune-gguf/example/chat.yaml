# An adapter to export. The rows are model-written.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: rows.jsonl
output_dir: out
lora_r: 8
