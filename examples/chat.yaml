# Teaches a small chat model a few facts. `make demo` runs this.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/chats.jsonl
output_dir: runs/chat
learning_rate: 3e-4
num_train_epochs: 6
save_steps: 0
