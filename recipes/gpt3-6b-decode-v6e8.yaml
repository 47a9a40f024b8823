# Generates from the newest checkpoint of the recipe gpt3-6b-v6e8, on another mesh. Launch that one first.
name: gpt3-6b-decode-v6e8
model:
  name: gpt3-6b
  weights: run:gpt3-6b-v6e8
  tokenizer: bytes
slice: v6e-8
parallelism: {fsdp: 2, tensor: 4}
decode:
  prompts: ["I love to"]
  max_new_tokens: 64
