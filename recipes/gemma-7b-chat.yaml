# A chat page, on a v5e-4, for the newest checkpoint of the recipe gemma-7b-v4-64. `tpuctl connect` opens it.
name: gemma-7b-chat
model:
  name: gemma-7b
  weights: run:gemma-7b-v4-64
  chat_template: plain-chat.jinja    # a base model has none of its own
slice: v5e-4
parallelism: {tensor: 4}
serve:
  batch_size: 8
  max_length: 8192
  stop: ["\nUser:"]                  # nor a token that ends its turn
secrets:
  HF_TOKEN: huggingface/token        # for the tokenizer
