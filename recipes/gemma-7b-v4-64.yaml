# Continues gemma-7b's pre-training on JSON Lines in a bucket, at length 8192 on a v4-64.
name: gemma-7b-v4-64
model:
  name: gemma-7b
  weights: hf://google/gemma-7b
slice: v4-64
parallelism: {fsdp: 8, tensor: 4}
train:
  data: gs://your-bucket/corpus/*.jsonl
  steps: 1000
  batch_size: 128
  sequence_length: 8192
  accumulate: 8
  optimizer: {learning_rate: 2e-5, warmup_steps: 100}
  checkpoint: {every: 100}
secrets:
  HF_TOKEN: huggingface/token
