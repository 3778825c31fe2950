# Signs of slow serving in an engine's log. log.py explains the fields.
# A line belongs to the first sign that matches it.

- cause: slow_quantization_kernel
  wordings:
    - so forcing (awq|gptq)
    - (awq|gptq) quantization is not fully optimized
  remedy: Remove --quantization, so that the engine may choose Marlin kernels.

- cause: slow_quantization_kernel
  wordings:
    - quantization is not fully optimized
    - slow and unoptimized
    - dequantize\w* .*on the fly
    - Falling back to (slow impl|Moe WNA16|unoptimized)
  remedy: 'Use a checkpoint in a format that this GPU has fast kernels for: FP8, or 4-bit AWQ or GPTQ.'

- cause: weight_only_quantization
  wordings:
    - (not have native support for|lacks native) FP[48]
  severity: note
  remedy: The weights save memory, but prompts and large batches are no faster than in 16 bits on this GPU.

- cause: eager_mode
  wordings:
    - Enforce eager set
    - '[Cc]udagraph is disabled under eager'
  remedy: Remove --enforce-eager.

- cause: eager_mode
  wordings:
    - (Cuda|CUDA) graph.* disabled because
    - Disabling CUDA Graphs
    - cudagraph_mode\W(\S+ )?(to )?NONE
  remedy: Without CUDA graphs the host launches every kernel of every token. Change what the line names.

- cause: kv_cache_full
  wordings:
    - is preempted by
    - KV cache pool is full
    - Decode out of memory happened
    - 'Preemptions: [1-9]'
  on_cpu: true
  remedy: >-
    Requests are being computed twice. Raise {memory}, quantize the cache with {kv_dtype}, or lower {token_budget} or
    {batch}.

- cause: nccl_over_sockets
  wordings:
    - via NET/Socket
  remedy: NCCL uses plain TCP. If the nodes have InfiniBand or RoCE, give the container its devices and drivers.

- cause: slow_collectives
  wordings:
    - lacks GPU P2P capability
    - can be spread out to 2\+ nodes
  remedy: The GPUs exchange results through the host or the network. Try a smaller {tp}, and more replicas.

- cause: slow_attention_backend
  wordings:
    - Using (\w+\.)?(TRITON_ATTN|FLEX_ATTENTION|FlexAttention|XFormers|XFORMERS) (attention )?backend
    - Setting attention backend to triton
    - precluded higher-priority backend
  remedy: >-
    This kernel is usually slower than FlashAttention or FlashInfer. Unless the GPU or the model needs it, look for
    the flag that forced it: {kv_dtype}, the block size or the attention backend.

- cause: no_overlap
  wordings:
    - 'Async scheduling (will be|is) disabled '
    - Overlap schedul\w+ is disabled
  severity: note
  remedy: The GPU is idle while the host works between steps. Measure once without what the line names.

- cause: untuned_kernels
  wordings:
    - Using default .*config\. Performance might be sub-optimal
  severity: note
  remedy: The engine has no kernel settings tuned for this model on this GPU. Its repository has a script to make them.

- cause: slow_tokenizer
  wordings:
    - Using a slow tokenizer
  on_cpu: true
  remedy: Use a checkpoint that has a tokenizer.json.

- cause: debug_setting
  wordings:
    - VLLM_TRACE_FUNCTION is enabled
  on_cpu: true
  remedy: Unset it.

- cause: wsl
  wordings:
    - as WSL is detected
  severity: note
  remedy: Copies to the GPU are slower there. Run `wsl --update`, or use Linux.
