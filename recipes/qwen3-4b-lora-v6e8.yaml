# Trains a LoRA adapter for qwen3-4b on sequences of 32,768 tokens, split over the sequence axis of a v6e-8.
name: qwen3-4b-lora-v6e8
model:
  name: qwen3-4b
  weights: hf://Qwen/Qwen3-4B
slice: v6e-8
parallelism: {data: 2, fsdp: 2, sequence: 2}
train:
  data: data/stories.jsonl    # a sample; for your own: --set train.data=gs://BUCKET/chats/*.jsonl
  steps: 20
  batch_size: 4
  sequence_length: 32768
  lora: {name: default, rank: 16}
  optimizer: {learning_rate: 2e-4, warmup_steps: 5, weight_decay: 0}
