# Learns to call tools. The tool definitions that every row starts with are computed once a step.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/tool_calls.jsonl
output_dir: runs/tool_calls
chat_template: chatml  # SmolLM2's own drops tool calls.
learning_rate: 1e-4
