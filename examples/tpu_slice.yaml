# Run the same command on every host of the slice, and again after each pre-emption. Before you rent one:
#   crosstune plan examples/tpu_slice.yaml --topology v6e:4x4
backend: jax
mesh: {data: 1, fsdp: -1, tensor: 1}
model: meta-llama/Llama-3.1-8B-Instruct
dataset: examples/data/chats.jsonl
# Each host moves its share of a checkpoint, 1 GiB at a time. The first needs 32 GB of disk for the final model.
output_dir: gs://your-bucket/runs/tpu_slice  # Needs: pip install gcsfs
packing: true
max_length: 4096
batch_size: 32
save_steps: 200
save_total_limit: 2
resume: true
