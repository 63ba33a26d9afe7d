# Learns to call tools. The tool definitions that every row starts with are computed once a step.
# Afterwards, `crosstune report runs/tool_calls` shows the held-out calls before and after.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/data/tool_calls.jsonl
output_dir: runs/tool_calls
chat_template: chatml  # SmolLM2's own drops tool calls.
learning_rate: 1e-4
num_train_epochs: 4

eval_dataset: examples/data/tool_calls_held_out.jsonl
eval_steps: epoch
eval_reward_funcs: [tool_call_match]
eval_max_new_tokens: 48
