# The engine's own default is always added to a knob's values. docs/formats.md describes the format.
# Speculation follows the model: see engines/lmdeploy.py.
knobs:
  tp: [1, 2, 4, 8]
  backend: [turbomind, pytorch]
  max-batch-size: [32, 128, 256, 512, 1024]
  max-prefill-token-num: [1024, 2048, 4096, 8192, 16384]
  cache-max-entry-count: [0.6, 0.8, 0.9]
  eager-mode: {values: [false, true], only_with: {backend: pytorch}}
  dtype: [auto, float16, bfloat16]
  quant-policy: {values: [0, 8, 4], needs: [lossy_allowed]}
  enable-prefix-caching: [false, true]
  vision-max-batch-size: {values: [1, 8], needs: [images]}
