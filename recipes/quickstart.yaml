# Trains a tiny model on this machine, with no download: train, eval, checkpoints, a profile and decoding.
name: quickstart
model:
  name: tiny
  dtype: float32              # a CPU is slower in bfloat16
slice: cpu-2                  # two emulated devices
train:
  data: data/stories.jsonl    # one-line stories, made from a few templates
  steps: 200
  batch_size: 8
  sequence_length: 128
  optimizer: {learning_rate: 5e-3, warmup_steps: 20}
  checkpoint: {every: 100}
eval:
  data: data/stories-held-out.jsonl
  every: 100
decode:
  prompts: ["In the morning, the", "After the storm, a"]
  max_new_tokens: 120
profile: {start: 5, steps: 3}
