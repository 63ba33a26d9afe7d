# Three of the plugins at once. The rows are model-written, and the last repeats the first.
trainer: weighted_sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: rows.jsonl
transforms: [dedupe]
callbacks: [{name: time_budget, minutes: 10}]
output_dir: out
lora_r: 8
