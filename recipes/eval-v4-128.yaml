# Trains gemma2-2b on the 64 chips of a v4-128, and evaluates with a batch of less than one sequence a chip.
name: eval-v4-128
model: gemma2-2b
slice: v4-128
train:
  data: data/stories.jsonl
  steps: 50
  batch_size: 128
  sequence_length: 2048
  optimizer: {warmup_steps: 10}
eval:
  data: data/stories-held-out.jsonl
  every: 25
  batch_size: 16
