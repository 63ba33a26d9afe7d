# A small GPT-2 from a config, a vocabulary and a text file. Then:
#   crosstune generate examples/from_scratch.yaml --prompt "the pale moon"
trainer: lm
from_scratch: true
model: examples/data/gpt2.json
tokenizer: examples/data/vocab.txt
dataset: examples/data/verses.txt
eval_dataset: 0.1
output_dir: runs/from_scratch
learning_rate: 3e-3
max_steps: 150
logging_steps: 50
