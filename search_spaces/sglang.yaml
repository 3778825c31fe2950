# The engine's own default is always added to a knob's values. docs/formats.md describes the format.
# Speculation, backends and layouts follow the model, card and version: see engines/sglang_offers.py.
knobs:
  tp-size: [1, 2, 4, 8, 16]
  pp-size: {values: [1, 2, 4], needs: [several_gpus, no_nvlink]}
  ep-size: {values: [1, 2, 4, 8], needs: [several_gpus, experts]}
  dcp-size: {values: [2, 4, 8], needs: [several_gpus, latent_attention]}
  max-running-requests: [64, 256, 1024]
  chunked-prefill-size: [1024, 2048, 4096, 8192, 16384, 32768]
  mem-fraction-static: [0.8, 0.85, 0.9]
  # A batch above this size runs without graphs.
  cuda-graph-max-bs-decode: [128, 512]
  enable-mixed-chunk: [false, true]
  dtype: [auto, float16, bfloat16]
  kv-cache-dtype: {values: [auto, fp8_e4m3], needs: [lossy_allowed]}
  quantization: {values: [fp8], needs: [unquantized, lossy_allowed]}
  disable-radix-cache: [false, true]
  stream-interval: [4, 10]
  tokenizer-worker-num: [4]
  # The image encoder: whole on each GPU with a share of the images, and the threads that prepare them.
  mm-enable-dp-encoder: {values: [false, true], needs: [images, several_gpus]}
  mm-processor-worker-num: {values: [4], needs: [images]}
