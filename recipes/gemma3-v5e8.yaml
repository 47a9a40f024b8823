# Fine-tunes gemma3-1b on a v5e-8, with a profile and decoding.
name: gemma3-v5e8
model:
  name: gemma3-1b
  weights: hf://google/gemma-3-1b-pt
slice: v5e-8
train:
  data: data/stories.jsonl    # a sample; for your own: --set train.data=gs://BUCKET/corpus/*.jsonl
  steps: 20
  batch_size: 32
  sequence_length: 2048
  optimizer: {learning_rate: 2e-5, warmup_steps: 5}
decode:
  prompts: ["In the morning, the", "I love to"]
  max_new_tokens: 64
profile: {start: 5, steps: 3}
secrets:
  # Gemma is gated: kubectl create secret generic huggingface --from-literal=token=…
  HF_TOKEN: huggingface/token
