# The same facts in an adapter. To merge it: crosstune export runs/lora --output-dir runs/merged
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chats.jsonl
output_dir: runs/lora
lora_r: 16
learning_rate: 1e-3
num_train_epochs: 6
sample_prompts: ["What is crosstune?"]
