# For a model that embeds or reranks. It has no decode, so the cache and speculation do not matter.
knobs:
  tensor-parallel-size: [1, 2, 4, 8]
  max-num-seqs: [1024]
  max-num-batched-tokens: [32768]
  enforce-eager: [false]
  dtype: [auto, float16, bfloat16, float32]
  quantization: {values: [fp8], needs: [gpu, unquantized, lossy_allowed]}
  # A small model waits for the processes that tokenize its texts.
  api-server-count: {values: [4], needs: [gpu]}
