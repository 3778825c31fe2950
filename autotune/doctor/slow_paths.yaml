# Settings with which an engine is known to take a slower path. slow_paths.py explains the fields.
# A setting belongs to the first entry that matches it and applies.

- cause: debug_setting
  settings:
    - cuda_launch_blocking=1
  effect: makes the host wait for every kernel
  remedy: Unset it.

- cause: debug_setting
  settings:
    - vllm_trace_function=1
  when: anywhere
  effect: logs every Python call
  remedy: Unset it.

- cause: debug_setting
  settings:
    - triton_interpret=1
  effect: runs Triton's kernels in Python
  remedy: Unset it.

- cause: debug_setting
  settings:
    - pytorch_no_cuda_memory_caching=1
  effect: asks the driver for every tensor
  remedy: Unset it.

- cause: debug_setting
  settings:
    - torch(dynamo|_compile)_disable=1
  when: anywhere
  effect: turns compiling off
  remedy: Unset it.

- cause: debug_setting
  settings:
    - (vllm_logging_level|tm_log_level|log-level)=(debug|trace)
    - nccl_debug=trace
    - tm_debug_level=debug
    - (enable-nan-detection|vllm_compute_nans_in_logits)=(1|true)
  when: anywhere
  effect: adds logging or checks to every step
  remedy: Remove it once the fault is found.

- cause: lora_overhead
  settings:
    - (enable-lora=true|(lora-paths|adapters)=.+)
  when: anywhere
  effect: adds LoRA kernels to every layer, which can slow even requests for the base model
  remedy: >-
    With one adapter, merge it into the weights. Otherwise serve the base model apart, and keep the largest rank and
    the number of adapters in a batch as low as you can.

- cause: slow_kv_cache_format
  settings:
    - kv-cache-dtype=\w+_per_token_head
  effect: is read only by the Triton attention kernel, which falls behind the others as the context grows
  remedy: &plain_cache Use a 16-bit or fp8 cache, if the context still fits.

- cause: slow_kv_cache_format
  settings:
    - kv-cache-dtype=(turboquant|octave|ultraquant)\w+
    - quant-policy=(42|turbo_quant)
  effect: saves memory, but every step must unpack the cache in kernels of its own
  remedy: *plain_cache

- cause: slow_kv_cache_format
  settings:
    - kv-cache-dtype=fp8_e5m2
  when: known_gpu
  from_capability: 9
  below_capability: 10
  effect: is not read by FlashAttention 3, so the engine takes another attention kernel
  remedy: Use fp8_e4m3.

- cause: slow_kv_cache_format
  settings:
    - kv-cache-dtype=fp8\w*
  below_capability: 8.9
  is_costly: false
  effect: is converted in software on this GPU, which has no fp8 arithmetic
  remedy: Keep it only if you need the room in the cache.

- cause: slow_attention_backend
  settings:
    - (\w+-)?(attention-backend|attention-config\.backend|vllm_attention_backend)=(triton(_attn\w*|_mla)?|flex_attention|torch_(native|sdpa)|xformers)
  from_capability: 8
  effect: is a fallback that is usually slower than FlashAttention or FlashInfer, most of all on long contexts
  remedy: &own_choice Remove it, so that the engine chooses the fastest that this GPU and model allow.

- cause: slow_attention_backend
  settings:
    - vllm_flash_attn_version=2
    - attention-config\.flash_attn_version=2
    - vllm_mla_disable=1
  from_capability: 9
  below_capability: 10
  effect: turns off the attention kernel that was made for this GPU or model
  remedy: &remove Remove it, unless it works around a crash.

- cause: slow_quantization_kernel
  settings:
    - (format|quantization|load-format)=(bitsandbytes|gguf|aqlm|squeezellm|hqq|deepspeedfp|[23]-bit gptq)
  effect: has no tuned kernels in this engine, and is often slower than 16-bit weights
  remedy: Use a checkpoint in FP8, or in 4-bit AWQ or GPTQ.

- cause: slow_quantization_kernel
  settings:
    - (moe|linear|kernel-config\.\w+).backend=emulation
    - vllm_use_nvfp4_ct_emulations=1
  effect: unpacks the weights to 16 bits in every step
  remedy: *own_choice

- cause: slow_quantization_kernel
  settings:
    - format=(awq|gptq)
  when: gpu_without_marlin
  effect: runs without the fast Marlin kernels on a GPU this old
  remedy: Try LMDeploy, which has 4-bit kernels for it, or 16-bit weights if they fit.

- cause: weight_only_quantization
  settings:
    - (format|quantization)=fp8\w*
  below_capability: 8.9
  is_costly: false
  effect: 'is computed in 16 bits on this GPU, which has no fp8 arithmetic: prompts and large batches gain nothing'
  remedy: For speed under load, try an INT8 (W8A8) checkpoint.

- cause: weight_only_quantization
  settings:
    - format=nvfp4
    - quantization=modelopt_fp4
  when: known_gpu
  below_capability: 10
  is_costly: false
  effect: 'is computed in 16 bits on this GPU, which has no fp4 arithmetic: prompts and large batches gain nothing'
  remedy: For speed under load, try an FP8 checkpoint.

- cause: slow_dtype
  settings:
    - dtype=(float32|float)
  effect: doubles the bytes of every weight, and rules out the fast attention kernels
  remedy: Remove it.

- cause: cpu_offload
  settings:
    - (cpu-offload-gb|offload-group-size)=(?!0(\.0)?$)\d.*
  effect: sends weights across PCIe for every token
  remedy: Use a quantized checkpoint or more GPUs instead.

- cause: slow_backend
  settings:
    - backend=pytorch
  is_costly: false
  effect: is usually slower than TurboMind
  remedy: Try --backend turbomind, if it supports the model.

- cause: slow_backend
  settings:
    - model-impl=transformers
    - vllm_use_v1=0
    - sampling-backend=pytorch
  effect: takes general or older code in place of the engine's fastest
  remedy: *remove

- cause: slow_tokenizer
  settings:
    - tokenizer-mode=slow
  when: anywhere
  effect: turns text into tokens in Python
  remedy: *remove

- cause: slow_grammar_backend
  settings:
    - (guided-decoding-backend|grammar-backend|structured-outputs-config\.backend)=(outlines|lm-format-enforcer)
  when: anywhere
  is_costly: false
  effect: is slower than xgrammar on requests for structured output
  remedy: *own_choice

- cause: no_overlap
  settings:
    - disable-(overlap-schedule|async-output-proc|frontend-multiprocessing)=true
  effect: leaves the GPU idle while the host works between steps
  remedy: *remove

- cause: no_overlap
  settings:
    - async-scheduling=false
  when: overlap_is_default
  effect: leaves the GPU idle while the host works between steps
  remedy: *remove

- cause: no_overlap
  settings:
    - distributed-executor-backend=ray
  is_costly: false
  effect: passes every step through Ray
  remedy: On one machine, remove it.

- cause: deterministic_mode
  settings:
    - vllm_batch_invariant=1
    - enable-deterministic-inference=true
  effect: takes slower kernels, whose results do not depend on the batch
  remedy: Remove it, unless answers must repeat exactly.

- cause: eager_mode
  settings:
    - all2all-backend=deepep_high_throughput
    - vllm_all2all_backend=deepep_high_throughput
    - deepep-mode=normal
  when: several_gpus
  effect: is made for prompts, and turns CUDA graphs off
  remedy: On a server that also generates tokens, use DeepEP's low-latency mode.

- cause: partial_graphs
  settings:
    - compilation-config\.cudagraph_mode=piecewise
  is_costly: false
  effect: leaves attention outside the CUDA graphs, which costs most at low load
  remedy: Try without it.

- cause: not_compiled
  settings:
    - compilation-config\.(mode|level)=(0|none)
  effect: turns torch.compile off, so small kernels are not fused
  remedy: *remove

- cause: slow_collectives
  settings:
    - nccl_(p2p|shm)_disable=1
    - nccl_net=socket
    - (vllm_all2all_|all2all-)backend=naive
  when: several_gpus
  effect: makes the GPUs exchange results by a slower route
  remedy: Remove it, unless the engine hangs without it.

- cause: slow_collectives
  settings:
    - nccl_ib_disable=1
  when: several_gpus
  is_costly: false
  effect: makes GPUs on different machines exchange results over TCP
  remedy: Unset it, if the model spans machines that have InfiniBand or RoCE.

- cause: slow_collectives
  settings:
    - disable-custom-all-reduce=true
  when: has_custom_all_reduce
  is_costly: false
  effect: leaves small exchanges between GPUs to NCCL, which takes longer over them
  remedy: *remove

- cause: no_prefix_cache
  settings:
    - enable-prefix-caching=false
    - disable-radix-cache=true
  when: prefix_cache_is_default
  is_costly: false
  effect: computes a shared system prompt or a chat's history again for every request
  remedy: Remove it, if your prompts share their beginnings.

- cause: no_chunked_prefill
  settings:
    - enable-chunked-prefill=false
    - chunked-prefill-size=-1
  is_costly: false
  effect: lets one long prompt hold up every answer that is being generated
  remedy: Remove it, if answers stall.

- cause: kv_transfer
  settings:
    - kv-transfer-config=.+
    - kv-offloading-size=.+
    - enable-(lmcache|hierarchical-cache)=true
  is_costly: false
  effect: copies the KV cache out of the GPU, which pays only if it is used again
  remedy: Measure once without it.
