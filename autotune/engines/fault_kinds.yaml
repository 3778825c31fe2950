# The kinds of fault that engines log, under their rank. fault_kinds.py explains the ranks and the fields.
# A line belongs to the first kind that matches it. The broad ones are tried last.

ROOT:
  - cause: gpu_busy
    remedy: >-
      Something else holds GPU memory. Find it with nvidia-smi and stop it, pick other GPUs with CUDA_VISIBLE_DEVICES,
      or lower {memory} to what is free.
    wordings:
      - less than (the )?desired [gc]pu memory
      - free memory on .* less than
      - busy or unavailable
      - occupied by other process

  - cause: kv_too_small
    remedy: Too little is left for the KV cache. Raise {memory}, lower {context}, or use more GPUs by raising {tp}.
    wordings:
      - no available memory for (the )?(kv )?cache
      - can be stored in (the )?kv.cache
      - kv.cache is needed
      - than the available kv.cache
      - enough (\w+ )?memory for (the )?kv
      - insufficient (\w+ )?memory for (the )?kv
      - 'available kv cache memory: -'
      - kv.cache (\w+ ){0,2}too small
      - exceeds available \w+ cache
      - leaves? no (gpu )?(memory|room) for
      - cache is too small to

  - cause: shared_memory
    remedy: >-
      /dev/shm is too small. Start the container with --ipc=host or a larger --shm-size; on Kubernetes, mount an
      emptyDir with medium Memory there.
    wordings:
      - creating shared memory
      - attaching to shared memory
      - space (left )?(in|on) .*/dev/shm
      - bus error
      - /dev/shm.*(no space|failed|too small)
      - failed to (extend|create|open|allocate) (/dev/shm|shared memory)
      - insufficient shared memory
      - unable to (write to|open|mmap) .*(</torch_|shared memory)
      - sigbus

  - cause: host_out_of_memory
    remedy: >-
      The host ran out of RAM. Give the process or its container more, or run fewer engines at once. If it was
      compiling kernels, set MAX_JOBS=2. On the CPU, lower {memory}.
    wordings:
      - oomkilled
      - oom-kill
      - 'out of memory: kill'
      - cannot allocate memory(?! in static)
      - defaultcpuallocator
      - std::bad_alloc
      - running low on memory
      - \nmemoryerror
      - killed signal terminated program
      - 'failed: \[code=137'
      - too large swap space
      - not enough host memory

  - cause: out_of_memory
    remedy: >-
      The GPU ran out of memory. Lower {memory}, {batch} or {token_budget}. If it was still loading weights, use more
      GPUs by raising {tp}, or a quantized checkpoint.
    wordings:
      - out of memory(?! happened)
      - outofmemoryerror
      - cuda_error_out_of_memory
      - cudaerrormemoryallocation
      - cuda oom\b
      - _status_alloc_failed
      - not enough gpu memory
      - failed to cuda (calloc|malloc)
      - hiperroroutofmemory

  - cause: context_too_long
    remedy: The model was not made for so long a context. Lower {context} to the model's limit, or leave it out.
    wordings:
      - (greater|larger) than the (derived|model's) (max|context)

  - cause: bad_parallelism
    remedy: >-
      The model cannot be split this way over these GPUs. Set {tp} to a number that divides its attention heads and
      quantization blocks, and let the parallel sizes multiply to no more than the visible GPUs.
    wordings:
      - divisible by (?!page|block.size|the other)
      - rank \d+ is out of (bounds|range)
      - than the number of available gpus
      - invalid device ordinal
      - required (gpus|devices) exceeds
      - not aligned with the quantized weight
      - duplicate gpu detected
      - pipeline parallelism is (not|only) supported
      - '% (self\.)?(tp|tensor_para|world_size)\w* == 0'
      - number of experts in the model must be
      - than (the )?total available cuda gpus
      - must (evenly )?divide
      - greater than the number of experts
      - not a divisor
      - invalid device id
      - cannot be divided by
      - world size \S+ (is|must)
      - device >= 0 && device < num_gpus
      - tp.size must

  - cause: unsupported_dtype
    remedy: >-
      This GPU or model lacks that number format. Use --dtype float16 on a GPU without bfloat16, leave {kv_dtype} at
      its default, or choose a checkpoint quantized for this GPU.
    wordings:
      - bfloat16 is (only|not) supported
      - not support (bfloat16|bf16|fp8|float16)(?!.*(fall|casting|marlin))
      - not supported (for|on) .{0,8}the current gpu
      - fp8\w* (kv cache |data type )?(is )?not supported
      - float16 is not supported for
      - not implemented for '(bfloat16|half|float8)
      - \.bf16' requires
      - no valid attention backend
      - unsupported (data ?type|dtype)
      - requires (compute )?capability
      - not supported for quantization method
      - no compiled \w+ for
      - requires sm>=
      - no \w+ (moe )?backend supports
      - failed to find a kernel that can implement
      - only supports? (fp16|bf16)

  - cause: remote_code
    remedy: The model brings its own Python code. Read it, and if you trust it add --trust-remote-code.
    wordings:
      - contains custom code
      - requires you to execute the
      - (set|setting|pass|using|use) (the \w+ )?.?-*trust.remote.code

  - cause: broken_install
    remedy: >-
      FlashInfer fetches compiled kernels as it starts, and could not. Give it the network once, or install the
      package flashinfer-cubin of the same release.
    wordings:
      - failed to (down)?load.*cubin

  - cause: model_access
    remedy: >-
      The tokenizer fetches its vocabulary from OpenAI's servers as it starts, apart from the model. Without a
      network, copy the .tiktoken files to a folder and set TIKTOKEN_ENCODINGS_BASE to it; for tiktoken itself, copy
      its cache and set TIKTOKEN_CACHE_DIR.
    wordings:
      - download\w* or load\w* vocab
      - host='openaipublic

  - cause: model_access
    remedy: >-
      The model's files could not be found or fetched. Check its name or path and the network. For a gated or private
      model, accept its licence and set HF_TOKEN.
    wordings:
      - gatedrepoerror
      - gated repo
      - 40[13] client error
      - 40[13] (forbidden|unauthorized).*(http|token)
      - repositorynotfounderror
      - repository not found
      - revisionnotfounderror
      - localentrynotfounderror
      - invalid repository id
      - not a valid model identifier
      - access to model .* is restricted
      - repo id must
      - couldn't connect to .*(huggingface|load)
      - cannot find any model weights
      - not appear to have a file named
      - can't load the configuration
      - offlinemodeisenabled
      - failed to download
      - error (while )?downloading
      - no file named
      - can't load (the )?(tokenizer|model|\w+ processor)
      - host='(\S*huggingface|hf-mirror|\S*\.hf\.co|\S*modelscope)
      - 429 (client error|too many)
      - cas service error
      - incorrect path_or_model_id
      - no supported config format
      - hfvalidationerror
      - entrynotfounderror
      - invalid (user token|credentials in authorization)
      - could not locate the \S+ inside
      - 'no such file or directory: \S*(/config\.json|/tokenizer[\w.]*|/params\.json)'
      - not a local folder

  - cause: unsupported_model
    remedy: >-
      This release does not know the model's architecture. Upgrade the engine and its transformers, or try another
      engine.
    wordings:
      - not recognize this architecture
      - architectures? .* (are|is) not supported
      - unrecognized model in
      - unsupported (model )?architecture(?!\n)
      - unrecognized configuration class
      - has no \w+ implementation
      - can ?not found rewrite for
      - model type .* (is )?not supported
      - unsupported model type
      - could not find model architecture
      - no model architectures are specified
      - architecture \S+ is not supported
      - not compatible with (vllm|sglang)
      - tokenizer class \S+ does not exist

  - cause: bad_flag
    remedy: The engine refuses a flag or its value. Check the command against this release's --help.
    wordings:
      - unrecognized arguments
      - 'error: argument'
      - ambiguous option
      - arguments are required
      - no such option
      - not match the quantization method
      - unknown quantization method
      - input should be (a valid|less|greater)(?!.*'body')

  - cause: bad_flag
    remedy: >-
      A parser needs tokens that this model's tokenizer lacks. Give --reasoning-parser and --tool-call-parser the
      values that the model's card names, or remove them. If they worked before, go back to that release.
    only_at_start: true
    wordings:
      - (parser|extractor) could not locate
      - think\w*[ _]token.* (must|not found|not in)
      - (reasoning|thinking|tool.call) (start|end)\S* tokens?\b.* (must|not found|not in)

  - cause: port_in_use
    remedy: Another process has the port. Stop it, or choose another with {port}.
    wordings:
      - address already in use
      - eaddrinuse
      - port \d+ is (already in use|not available)(?!, trying)

  - cause: driver_mismatch
    remedy: >-
      The driver does not match the CUDA release that the engine was built for. Update the driver and reboot, or
      install a build of the engine for this driver. In a container, check LD_LIBRARY_PATH for a stale cuda-compat.
    wordings:
      - driver on your system is too old
      - driver version is insufficient
      - driver/library version mismatch
      - 'error 80[34]:'
      - kernel image is invalid
      - unsupported toolchain
      - unsupported display driver
      - forward compatibility was attempted
      - 'unsatisfied condition: cuda'
      - requires a newer driver
      - nvmlerror_(librmversionmismatch|functionnotfound)
      - 'undefined symbol: cu[a-z]+(_v\d)?\n'

  - cause: driver_mismatch
    remedy: >-
      The engine was built for another major release of CUDA than its torch, or than this machine has. Install the
      engine and torch together in a new environment, for a CUDA release that nvidia-smi allows.
    wordings:
      - libcudart\.so\S* cannot open

  - cause: driver_mismatch
    remedy: &other_gpu >-
      This build of the engine, its torch or its CUDA toolkit has no code for this GPU, which is too new or too old
      for it. A newer driver will not help. Install a build made for the GPU: Blackwell needs CUDA 12.8 or later.
    wordings:
      - no kernel image is available

  - cause: unsupported_gpu
    remedy: *other_gpu
    wordings:
      - not compatible with the current pytorch
      - unsupported gpu architecture
      - unsupported cuda arch
      - unknown cuda arch
      - not defined for option 'gpu-name'
      - does not support \.target
      - no supported cuda arch
      - is not a recognized processor
      - computecapability not supported
      - invalid value for --gpu-architecture
      - only supports? (sm_?\d+|ampere|hopper)
      - requires (gpus with )?sm_?[78]
      - invalid device function
      - requires \.target sm
      - no longer supports this gpu
      - unsupported architecture\n
      - 'llvm error: cannot select'
      - too old to be supported by the triton
      - sm ?\d+(\.x)? requires cuda
      - only supported on .{0,30}capability

  - cause: fabric_manager
    remedy: >-
      On a machine with NVSwitch, CUDA waits for NVIDIA's Fabric Manager. On the host, install the release that
      matches the driver exactly, and run `systemctl enable --now nvidia-fabricmanager`.
    wordings:
      - error 802
      - system not yet initialized
      - cuda_?error_?system_?not_?ready
      - fabric ?manager.* (not|fail)

  - cause: gpu_fault
    remedy: >-
      The GPU itself reports a fault, which no flag will mend. Look for Xid lines in dmesg, reboot the machine, and if
      it comes back use another GPU.
    wordings:
      - uncorrectable (ecc|nvlink)
      - fallen off the bus
      - gpu is lost
      - gpu requires reset
      - 'nvrm: xid'
      - unable to determine the device handle

  - cause: no_gpu
    remedy: The engine sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container --gpus all.
    wordings:
      - failed to infer device type
      - no cuda gpus are available
      - no cuda-capable device
      - found no nvidia driver
      - no accelerator
      - libcuda\.so\S* cannot open
      - not compiled with cuda
      - could not select device driver
      - cuda is not available\. *\n
      - failed to initialize nvml
      - no hip gpus
      - cuda (unknown error|driver initialization failed)
      - unexpected error from cudagetdevicecount
      - libcuda\.so cannot found
      - 0 active drivers
      - nvmlerror_(drivernotloaded|librarynotfound)
      - device string must not be empty
      - 'nvidia-container-cli: \w+ error'
      - unresolvable cdi devices

  - cause: missing_compiler
    remedy: >-
      Triton compiles C code as the engine starts. Install gcc and the headers of the engine's Python (python3-dev or
      python3-devel), or use the engine's image.
    wordings:
      - failed to find c compiler
      - 'python\.h: no such file'
      - python\.h' file not found
      - 'no such file or directory: ''(\S*[/-])?(gcc|cc|clang)'''
      - '\b(gcc|cc): (command )?not found'

  - cause: missing_compiler
    remedy: >-
      This launch compiles kernels as it starts. Install g++, ninja and the whole CUDA toolkit of the release that the
      engine's torch was built for, and point CUDA_HOME at it; or use the engine's image.
    wordings:
      - could not find (nvcc|cuda installation)
      - '(nvcc|ninja|\+\+|ptxas)''?: (command )?(not found|no such file)'
      - no working c\+\+ compiler
      - failed to find c\+\+ compiler
      - cuda_home (environment variable )?is not set
      - ninja is required
      - 'no such file or directory: ''\S*(nvcc|ninja|\+\+|ptxas|cuobjdump)'''
      - cannot find ptxas
      - 'fatal error: \S+: no such file'
      - cannot find (-l\w+|crt\w+\.o)
      - nvcc fatal
      - unsupported gnu version
      - cannot execute .cc1
      - cuda_home is not none
      - toolkit headers are incompatible
      - nvcc version (should|must)
      - cannot open source file
      - exists\(nvcc_path

  - cause: corrupt_checkpoint
    remedy: >-
      A file of the model is cut short, missing, or only a Git LFS pointer. Compare the files' sizes with the
      source's, and fetch them again with `hf download --force-download` or `git lfs pull`.
    wordings:
      - while deserializing header
      - headertoo(large|small)
      - metadataincompletebuffer
      - invalidheader
      - incomplete metadata
      - pytorchstreamreader failed
      - invalid load key
      - pickle data was truncated
      - not a valid json file
      - consistency check failed
      - gguf magic invalid
      - could not parse modelproto
      - model_proto->parsefromarray
      - no such file or directory.*\.safetensors
      - without having git-lfs
      - expected value at line 1 column 1
      - eof while parsing
      - unable to load (weights|vocabulary) from
      - referenced in .*index.* (missing|not found)

  - cause: bad_environment_variable
    remedy: >-
      The engine cannot use the value of this environment variable. Correct or unset it. Kubernetes sets NAME_PORT for
      every Service, so rename a Service called vllm or sglang, or set enableServiceLinks: false.
    wordings:
      - appears to be a uri
      - invalid literal for int.*'tcp://

  - cause: bad_environment_variable
    remedy: >-
      CUDA_VISIBLE_DEVICES holds what the engine cannot read. Give it the GPUs' numbers, such as 0,1, or unset it.
    wordings:
      - invalid literal for int.*'(gpu|mig)-
      - cuda_visible_devices is set to empty

  - cause: bad_environment_variable
    remedy: >-
      A request to the server's own address went to a proxy. Add 127.0.0.1, localhost and 0.0.0.0 to no_proxy, or
      unset http_proxy.
    wordings:
      - res=<response \[(403|407|50[234])\]

  - cause: cuda_before_fork
    remedy: >-
      CUDA was in use before the engine forked its workers. For vLLM, set VLLM_WORKER_MULTIPROC_METHOD=spawn. In a
      script, start the engine under `if __name__ == "__main__":`.
    wordings:
      - re-initialize cuda in forked
      - finished its bootstrapping phase
      - attempt has been made to start a new

  - cause: broken_install
    remedy: The build uses instructions that this processor lacks. Install one for this processor, or build it here.
    wordings:
      - illegal instruction +\(core
      - 'fatal python error: illegal instruction'
      - exec format error

  - cause: disk_full
    remedy: A disk is full. Make room, or point HF_HOME and TMPDIR at a larger one.
    wordings:
      - no space left on device
      - disk quota exceeded

  - cause: kernel_crash
    remedy: >-
      A GPU kernel failed. Try without CUDA graphs ({eager}), another attention backend or another release.
      CUDA_LAUNCH_BLOCKING=1 shows which kernel it was.
    wordings:
      - 'cuda (runtime )?error:'
      - illegal (memory access|instruction)
      - device-side assert
      - misaligned address
      - unspecified launch failure
      - cublas_status_
      - triton error
      - when stream is capturing
      - previous error during capture
      - segmentation fault
      - segfault encountered
      - 'out of resource: shared'
      - cudnn_status_
      - cuda driver error
      - memory access fault by gpu
      - cudart error

SYMPTOM:
  - cause: rendezvous
    remedy: >-
      The engine's processes could not find each other. Check that every node was started with the same address and
      port of the first node, and that it reaches them. Name the network interface in GLOO_SOCKET_IFNAME and
      NCCL_SOCKET_IFNAME (lo on one machine), and for vLLM set VLLM_HOST_IP to each node's own address.
    only_at_start: true
    wordings:
      - connectfullmesh
      - client socket has (timed out|failed)
      - server socket has failed
      - diststoreerror
      - distnetworkerror(?!.*(recv|reset|broken))
      - waiting for clients
      - rendezvous\w*(error|timeout)
      - store based barrier
      - wait timeout after
      - socket timeout
      - unable to find (address|interface) for
      - no socket interface found
      - retrieving ncclunique
      - every node should have a unique ip
      - did not receive response from front-end
      - failed to connect to gcs
      - any running ray instance
      - cannot provide a placement group
      - no available node types
      - master node .* is missing
      - gloo/transport.*(refused|timed? ?out|unreachable|ss_family)
      - gloo.*cannot assign requested

  - cause: slow_start
    remedy: >-
      vLLM gave up on a start that was only slow, as a download or a first compile is. Raise
      VLLM_ENGINE_READY_TIMEOUT_S.
    wordings:
      - timed out waiting for engine core processes to start

  - cause: hang
    remedy: >-
      The engine stopped making progress. Look at the last lines before this one, and at `py-spy dump` of a worker.
      With several GPUs, try NCCL_P2P_DISABLE=1; then try without CUDA graphs ({eager}).
    wordings:
      - watchdog timeout
      - collective operation timeout
      - watchdog got stuck
      - timed out waiting for
      - engine iteration timed out
      - rpc call to \w+ timed out
      - no heartbeat received
      - raychanneltimeouterror

  - cause: nccl
    remedy: >-
      The GPUs cannot talk to each other. Run again with NCCL_DEBUG=INFO for the reason; try NCCL_P2P_DISABLE=1, and
      across nodes set NCCL_SOCKET_IFNAME.
    wordings:
      - nccl error
      - nccl(system|internal|unhandledcuda|remote)error
      - nccl communicator was aborted
      - mismatch between collectives
      - nvshmem\S* .*(failed|non-zero status)
      - nccl warn .*(cuda failure|connect.* (failed|refused|closed))

  - cause: host_out_of_memory
    remedy: The process was killed, most often for want of RAM. Check dmesg or the container's memory limit.
    wordings:
      - \nkilled\n
      - \d killed\s
      - exit(ed with)? code:? 137

  - cause: stopped_early
    remedy: >-
      It was told to stop before it was up. Under Kubernetes that is most often a probe that ran out: give the
      container a startupProbe that allows for the download, the loading and the compiling.
    only_at_start: true
    wordings:
      - 'keyboardinterrupt: terminated'
      - (startup|liveness) probe failed

BROAD:
  - cause: permission_denied
    remedy: >-
      The engine's user may not use this path. Give it the right, or point HOME, HF_HOME and XDG_CACHE_HOME at a
      folder that it may write to. In a container, the user also needs a name: set USER.
    wordings:
      - permissionerror
      - permission denied
      - read-only file system
      - 'getpwuid\(\): uid'
      - no username set in
      - failed to map segment from shared

  - cause: host_limit
    remedy: >-
      A limit of the system was reached. Raise the open files (ulimit -n), the processes (ulimit -u, or the
      container's --pids-limit) or the locked memory (ulimit -l), whichever the line names.
    wordings:
      - too many open files
      - can't start new thread
      - thread creation failed
      - pthread_create failed
      - resource temporarily unavailable
      - ibv_reg_mr\w* failed

  - cause: model_access
    remedy: >-
      The model's files could not be loaded. Check its folder, the network, the proxy and its certificates, or
      download the model first and set HF_HUB_OFFLINE=1.
    only_at_start: true
    places: huggingface_hub/|modelscope/
    wordings:
      - certificate_verify_failed
      - proxyerror
      - failure in name resolution
      - hfhubhttperror
      - failed to load the tokenizer

  - cause: stale_cache
    remedy: >-
      A cache of compiled kernels is damaged, or shared by engines that start at once. Delete ~/.triton/cache,
      ~/.cache/vllm/torch_compile_cache and ~/.cache/flashinfer, and give each engine folders of its own.
    places: triton/runtime/cache\.py|_inductor/codecache\.py in (load|_load|_lookup)
    wordings:
      - (no such file|stale file|not empty|too short).*(\.triton/|torch_compile_cache|torchinductor_|cached_ops)
      - (\.triton/|torch_compile_cache|torchinductor_|cached_ops).*(no such file|too short)
      - stale file handle

  - cause: missing_compiler
    remedy: >-
      A kernel failed to compile, and the compiler's own message is above this line. Most often gcc, Python's headers
      or a part of the CUDA toolkit is missing or too old. Install it, or use the engine's image.
    wordings:
      - ninja build failed
      - 'ninja: build stopped'
      - error building extension
      - cppcompileerror
      - nvcc compilation
      - command '\[?'?\S*(gcc|cc|\+\+|ninja|clang)'.* (returned|failed)

  - cause: broken_install
    remedy: >-
      A system library is missing. Install the package that holds it (libnuma.so.1 is in libnuma1, for one), or add
      its folder to LD_LIBRARY_PATH.
    wordings:
      - cannot open shared object
      - version .(glibc|cxxabi)\w*_[\d.]+' not found
      - could not load libtorchcodec

  - cause: broken_install
    remedy: >-
      A package is missing. Install it into the engine's own Python, or install the engine anew with `autotune engine
      install`.
    wordings:
      - no module named
      - packagenotfounderror
      - pip install
      - please install
      - (is|are) not installed
      - to be installed
      - not found in your environment
      - executable file not found
      - command not found

  - cause: broken_install
    remedy: >-
      The installed packages do not go together: most often torch, transformers or a package of kernels is not the
      release that the engine needs. Install the engine anew in an empty environment, as `autotune engine install`
      does, or use its image.
    places: ' in <module>$|importlib'
    wordings:
      - importerror
      - undefined symbol
      - cannot import name
      - could not import module
      - failed to import
      - module '\S+' has no attribute
      - '''_opnamespace'''
      - operator \S+ does not exist
      - dll load failed
      - (tokenizer\w*|tokenizersbackend|processor)'? (object )?has no attribute
      - unexpected keyword argument
      - binary incompatibility
      - compiled using numpy 1
      - numpy is not available
      - could not load any \w+ library
      - already used by a transformers config
      - less than the minimum required version
      - failed to be inspected
      - version \S+ does not match
      - compiled with different cuda
      - incompatible function arguments
      - did not match any variant of untagged
      - duplicate template name
      - descriptors cannot (not )?be created
      - (requires?|upgrade( to)?|need) .?(transformers|torch|triton|numpy|flashinfer)\S* ?(>|<|==|to |version)
      - '[<>=]=? ?\d[\w.]* is required'
      - but (found|you have) \S+ ?(==|\d+\.\d+\.)
      - versionconflict
      - version mismatch
      - (incompatible|unsupported) \w+ version
      - versions? (are|is) (not |in)compatible

  - cause: weights_mismatch
    remedy: >-
      The checkpoint's tensors are not those that the engine expects of this model. Check that all its files are there
      and belong to its config.json, that an adapter was merged, and that this release knows its quantization. A newer
      engine often does.
    only_at_start: true
    places: ' in \w*(load_weights?|weight_loader\w*|load_\w+_weight|_load_module|_load_param|_load_w\d+)$'
    wordings:
      - not initialized from checkpoint
      - no module or parameter named
      - size mismatch for
      - attempted to load weight
      - 'keyerror: .\S*\.(\w*weight\w*|bias|\w*scales?\w*|qzeros|g_idx).\n'
      - (missing|unexpected) keys?\b.*state
      - loaded_weight\.s
      - exceeds dimension size
      - not found in params_dict
      - in loading state_dict
      - has no attribute '\w*(weight|scale|qzeros)

  - cause: unsupported_model
    remedy: >-
      This release cannot read the model's config.json. Upgrade the engine and its transformers. If the file was
      edited or written by another release of transformers, compare it with the original.
    only_at_start: true
    wordings:
      - config'? (object )?has no attribute
      - rope_(scaling|parameters)\W+(must|should)
      - unknown rope (scaling )?type

  - cause: broken_install
    remedy: >-
      The engine called a package in a way that the installed release does not allow. Most often transformers, torch
      or the model's own code is newer or older than it expects. Install the releases that the engine pins, or use its
      image. If they are installed, it is a bug: try another release of the engine.
    only_at_start: true
    places: /transformers/(processing|image_processing|tokenization|modeling)_utils\w*\.py|/transformers_modules/
    wordings:
      - 'attributeerror: (?!''nonetype)'
      - required (positional|keyword-only) argument
      - positional arguments? but
      - got multiple values for
      - takes no (keyword )?arguments

  - cause: weights_mismatch
    remedy: >-
      A tensor's shape is not what the engine expects of this model. Try a smaller {tp}, and without quantization or a
      draft model; then a newer release.
    only_at_start: true
    wordings:
      - shape mismatch
      - shapes cannot be multiplied
      - size of tensor a
      - is invalid for input of size
      - sizes of tensors must match
      - expanded size of the tensor

  - cause: unreadable_file
    remedy: >-
      A file that the engine reads is empty, cut short or on a failing disk; the traceback shows which. Download it
      again if it is the model's, and delete it if it is in a cache.
    only_at_start: true
    wordings:
      - jsondecodeerror
      - unpicklingerror
      - ran out of input
      - codec can't decode
      - input/output error

  - cause: bad_flag
    remedy: >-
      The address that it is to listen on is not this machine's or this container's. Give it 127.0.0.1, or 0.0.0.0 to
      be reached from outside.
    only_at_start: true
    wordings:
      - cannot assign requested address

  - cause: kernel_crash
    remedy: >-
      It failed while it compiled the model or recorded CUDA graphs. Try once without them ({eager}), which is slower;
      then another attention backend or another release.
    wordings:
      - capture \w*.?\w* graph failed
      - torch\._(inductor|dynamo)\.exc
      - compilationerror
      - ptxas(error| fatal)
      - passmanager::run failed
      - 'hip error: '

  - cause: bad_environment_variable
    remedy: The engine refuses this environment variable, or its value. Correct or unset it.
    only_at_start: true
    places: vllm/envs\.py|srt/environ\.py
    wordings:
      - environment variable(?!.*(allow|debug))
      - invalid value '.*' for (vllm|sglang)_
      - unrecognized cachingallocator
      - 'error: (vllm|sglang|sgl|nccl|pytorch)_[a-z\d_]+\b'
      - expandable.segments

  - cause: bad_flag
    remedy: The engine refuses a setting, alone or beside the others and this model. Change or remove it.
    only_at_start: true
    places: vllm/config(\.py|/)|arg_utils\.py|cli_args\.py|server_args\.py|arg_groups/|lmdeploy/messages\.py
    wordings:
      - \n(value error|assertion failed),
      - (?<![\w-])--[a-z]+[a-z-]+
      - mutually exclusive
      - invalid (choice|[\w ]+ parser)
      - (must|should|cannot|can only) (not )?(be|have|match|specify|use|set|equal)
      - requires?\b
      - is required
      - not (yet |currently )?(supported|compatible|allowed)
      - (not|only) (yet |currently )?supports?\b
      - incompatible with
      - '(valueerror|assertionerror|notimplementederror): (invalid|unknown|unsupported)'
      - only (\w+ )?(supported|used|valid\w*|available|works|allowed)
      - can not be
      - to be one of
      - '[,;] (but )?got\b'
      - (dis|en)abled,? but
      - cannot find the config file for
      - appears path-like

STALL:
  - cause: hang
    remedy: >-
      The log ends as the GPUs first talk to each other. If it has stood there for minutes, try NCCL_P2P_DISABLE=1. If
      that helps, turn off ACS or the IOMMU on the host. NCCL_DEBUG=INFO shows more.
    only_at_start: true
    wordings:
      - is using nccl==

  - cause: rendezvous
    remedy: >-
      The log ends while it waits for other processes or GPUs. If it has stood there for minutes, check that every
      node was started and reaches this one, and that the parallel sizes ask for no more GPUs than there are.
    only_at_start: true
    wordings:
      - waiting for creating a placement group
      - core engine proc\S* to connect
      - init torch distributed begin

NOTICE:
  - cause: context_truncated
    remedy: >-
      It serves a shorter context than was asked for. Raise {memory}, use more GPUs by raising {tp}, or set {context}
      to what you need.
    wordings:
      - session_len.? (is |was )?truncated
      - no enough blocks for

  - cause: backend_fallback
    remedy: >-
      It runs another backend than was asked for, usually a slower one. Mend the install or choose a model that the
      backend supports; or name the backend that you want.
    wordings:
      - fall(ing)? ?back to (the )?(pytorch (engine|backend)|transformers)

  - cause: slow_kernels
    remedy: It runs without some of its fast kernels. Install what the line names, or use the engine's image.
    wordings:
      - 'kernels are disabled:'

  - cause: context_too_long
    remedy: Requests were refused for their length. Shorten them, or raise {context}.
    wordings:
      - maximum context length is
      - longer than the (model's context|maximum model) length
      - smaller than the model context length
      - requested token count exceeds
