# Ten synthetic steps of gpt3-6b on a v6e-8, with a profile and a checkpoint: a first test of a cluster.
name: gpt3-6b-v6e8
model: gpt3-6b
slice: v6e-8
train:
  data: synthetic
  steps: 10
  batch_size: 32
  sequence_length: 2048
profile: {start: 5, steps: 3}
