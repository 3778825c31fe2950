# The engine's own default is always added to a knob's values. docs/formats.md describes the format.
# Speculation, backends, layouts and graph sizes follow the model, card and version: see engines/vllm_offers.py.
knobs:
  tensor-parallel-size: [1, 2, 4, 8, 16]
  # Over NVLink, tensor parallelism does the same job with less latency.
  pipeline-parallel-size: {values: [1, 2, 4], needs: [several_gpus, no_nvlink]}
  enable-expert-parallel: {values: [false, true], needs: [several_gpus, experts]}
  decode-context-parallel-size: {values: [2, 4, 8], needs: [several_gpus, latent_attention]}
  # Coarse steps, since each new value of these two misses the compile cache.
  max-num-seqs: [16, 64, 256, 512, 1024]
  max-num-batched-tokens: [512, 1024, 2048, 4096, 8192, 16384]
  gpu-memory-utilization: {values: [0.85, 0.95], needs: [gpu]}
  enforce-eager: [false, true]
  dtype: [auto, float16, bfloat16, float32]
  kv-cache-dtype: {values: [auto, fp8], needs: [gpu, lossy_allowed]}
  quantization: {values: [fp8], needs: [gpu, unquantized, lossy_allowed]}
  enable-prefix-caching: [false, true]
  stream-interval: {values: [4, 10], needs: [gpu]}
  api-server-count: {values: [4], needs: [gpu]}
  # The image encoder: whole on each GPU with a share of the images, in CUDA graphs, and fed through shared memory.
  mm-encoder-tp-mode: {values: [weights, data], needs: [images, several_gpus]}
  compilation-config.cudagraph_mm_encoder: {values: [true], needs: [images, gpu]}
  mm-processor-cache-type: {values: [lru, shm], needs: [images]}
