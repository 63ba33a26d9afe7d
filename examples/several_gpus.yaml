# One machine with eight GPUs. A step is 32 packed rows, however many devices share it.
backend: torch
devices: 8
sharding: fsdp
model: meta-llama/Llama-3.1-8B-Instruct
dataset: examples/data/chats.jsonl
output_dir: runs/several_gpus
packing: true
max_length: 4096
batch_size: 32
save_total_limit: 2
resume: true
