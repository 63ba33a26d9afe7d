# A recipe in Axolotl's keys. It and its rows are model-written.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: rows.jsonl
    type: alpaca
sequence_len: 1024
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]
micro_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 2e-4
warmup_ratio: 0.1
num_epochs: 4
optimizer: adamw_bnb_8bit
flash_attention: true
wandb_project:
