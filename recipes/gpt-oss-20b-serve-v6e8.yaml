# Serves gpt-oss-20b through OpenAI's API, split over the 8 chips of a v6e-8.
name: gpt-oss-20b-serve-v6e8
model:
  name: gpt-oss-20b
  weights: hf://openai/gpt-oss-20b
slice: v6e-8
parallelism: {tensor: 8}
serve:
  name: gpt-oss-20b
  batch_size: 64
  max_length: 16384
env:
  # More on-chip memory for each fused op.
  LIBTPU_INIT_ARGS: --xla_tpu_scoped_vmem_limit_kib=65536
secrets:
  # kubectl create secret generic huggingface --from-literal=token=…
  HF_TOKEN: huggingface/token
