# Trains llama3-8b on two v6e-16 slices: fsdp within each, data parallelism between them.
name: llama3-8b-multislice
model: llama3-8b
slice: {type: v6e-16, count: 2}
train:
  data: synthetic
  steps: 20
  batch_size: 64
  sequence_length: 8192
profile: {start: 5, steps: 3}
