# Generates with gemma3-270m on all 8 chips of a v5e-8, each with a copy of the model, at up to 32,768 tokens.
# On a Kaggle TPU machine: export HF_TOKEN, then add --on local.
name: gemma3-270m-decode-v5e8
model:
  name: gemma3-270m
  weights: hf://google/gemma-3-270m
slice: v5e-8
parallelism: {data: 8}
decode:
  prompts_file: data/prompts.jsonl    # a sample; for your own: --set decode.prompts_file=PATH
  max_new_tokens: 256
  temperature: 0.7
  top_p: 0.95
  batch_size: 64
  max_length: 32768
secrets:
  HF_TOKEN: huggingface/token
