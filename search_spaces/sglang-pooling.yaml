# For a model that embeds or reranks. It has no decode, so the cache and speculation do not matter.
knobs:
  tp-size: [1, 2, 4, 8]
  max-prefill-tokens: [65536]
  dtype: [auto, float16, bfloat16]
  quantization: {values: [fp8], needs: [unquantized, lossy_allowed]}
  # A small model waits for the processes that tokenize its texts.
  tokenizer-worker-num: [4]
  enable-dynamic-batch-tokenizer: [true]
