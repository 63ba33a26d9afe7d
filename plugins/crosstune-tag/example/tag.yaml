# Finds people, places and companies. The sentences are model-written and model-labelled.
trainer: tag
model: distilbert-base-uncased
dataset: train.conll
eval_dataset: eval.conll
output_dir: tagger
batch_size: 8
learning_rate: 1e-4
num_train_epochs: 8
eval_steps: epoch
metric_for_best_model: f1
load_best_model_at_end: true
