# Sorts support tickets. Then: crosstune predict --model runs/classify --dataset examples/data/tickets.csv
trainer: classify
model: sentence-transformers/all-MiniLM-L6-v2
dataset: examples/data/tickets.csv
eval_dataset: 0.2
output_dir: runs/classify
learning_rate: 1e-4
num_train_epochs: 10
