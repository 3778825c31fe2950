"""The kinds of fault that engines log, each with its wordings and its remedy."""

from dataclasses import dataclass
from enum import IntEnum


class Rank(IntEnum):
    """How surely a line is the cause. The lowest is named first, wherever it stands in the log."""

    ROOT = 0
    # Told by the form of an error, or by where it was raised. Engines survive many such, so warnings do not count.
    BROAD = 1
    # What the other processes report once one has died.
    SYMPTOM = 2
    # One of the above, logged as a warning by a server that never came up.
    WARNED = 3
    # The last line of a start that got no further.
    STALL = 4
    # The server runs on.
    NOTICE = 5


@dataclass(frozen=True)
class Kind:
    cause: str
    # Names the engine's flags by their roles.
    remedy: str
    # Lower-case patterns, divided by " | ". Each is searched alone, which is fast if it begins with plain text.
    wordings: str
    rank: Rank = Rank.ROOT
    # A pattern for "path in function". An exception from there that no wording matches is of this kind.
    places: str = ""
    # Once a server is up, the same words are about a request or about a peer that died.
    only_at_start: bool = False


_OTHER_GPU = (
    "This build of the engine, its torch or its CUDA toolkit has no code for this GPU, which is too new or too old for "
    "it. A newer driver will not help. Install a build made for the GPU: Blackwell needs CUDA 12.8 or later."
)

# A line belongs to the first kind that matches it. The broad ones are tried last.
KINDS = (
    Kind(
        "gpu_busy",
        "Something else holds GPU memory. Find it with nvidia-smi and stop it, pick other GPUs with "
        "CUDA_VISIBLE_DEVICES, or lower {memory} to what is free.",
        r"less than (the )?desired [gc]pu memory | free memory on .* less than | busy or unavailable"
        r" | occupied by other process",
    ),
    Kind(
        "kv_too_small",
        "Too little is left for the KV cache. Raise {memory}, lower {context}, or use more GPUs by raising {tp}.",
        r"no available memory for (the )?(kv )?cache | can be stored in (the )?kv.cache | kv.cache is needed"
        r" | than the available kv.cache | enough (\w+ )?memory for (the )?kv"
        r" | insufficient (\w+ )?memory for (the )?kv | available kv cache memory: - | kv.cache (\w+ ){0,2}too small"
        r" | exceeds available \w+ cache | leaves? no (gpu )?(memory|room) for | cache is too small to",
    ),
    Kind(
        "shared_memory",
        "/dev/shm is too small. Start the container with --ipc=host or a larger --shm-size; on Kubernetes, mount an "
        "emptyDir with medium Memory there.",
        r"creating shared memory | attaching to shared memory | space (left )?(in|on) .*/dev/shm | bus error"
        r" | /dev/shm.*(no space|failed|too small) | failed to (extend|create|open|allocate) (/dev/shm|shared memory)"
        r" | insufficient shared memory | unable to (write to|open|mmap) .*(</torch_|shared memory) | sigbus",
    ),
    Kind(
        "host_out_of_memory",
        "The host ran out of RAM. Give the process or its container more, or run fewer engines at once. If it was "
        "compiling kernels, set MAX_JOBS=2. On the CPU, lower {memory}.",
        r"oomkilled | oom-kill | out of memory: kill | cannot allocate memory(?! in static) | defaultcpuallocator"
        r" | std::bad_alloc | running low on memory | \nmemoryerror | killed signal terminated program"
        r" | failed: \[code=137 | too large swap space | not enough host memory",
    ),
    Kind(
        "out_of_memory",
        "The GPU ran out of memory. Lower {memory}, {batch} or {token_budget}. If it was still loading weights, use "
        "more GPUs by raising {tp}, or a quantized checkpoint.",
        r"out of memory(?! happened) | outofmemoryerror | cuda_error_out_of_memory | cudaerrormemoryallocation"
        r" | cuda oom\b | _status_alloc_failed | not enough gpu memory | failed to cuda (calloc|malloc)"
        r" | hiperroroutofmemory",
    ),
    Kind(
        "context_too_long",
        "The model was not made for so long a context. Lower {context} to the model's limit, or leave it out.",
        r"(greater|larger) than the (derived|model's) (max|context)",
    ),
    Kind(
        "bad_parallelism",
        "The model cannot be split this way over these GPUs. Set {tp} to a number that divides its attention heads "
        "and quantization blocks, and let the parallel sizes multiply to no more than the visible GPUs.",
        r"divisible by (?!page|block.size|the other) | rank \d+ is out of (bounds|range)"
        r" | than the number of available gpus | invalid device ordinal | required (gpus|devices) exceeds"
        r" | not aligned with the quantized weight | duplicate gpu detected"
        r" | pipeline parallelism is (not|only) supported | % (self\.)?(tp|tensor_para|world_size)\w* == 0"
        r" | number of experts in the model must be | than (the )?total available cuda gpus | must (evenly )?divide"
        r" | greater than the number of experts | not a divisor | invalid device id | cannot be divided by"
        r" | world size \S+ (is|must) | device >= 0 && device < num_gpus | tp.size must",
    ),
    Kind(
        "unsupported_dtype",
        "This GPU or model lacks that number format. Use --dtype float16 on a GPU without bfloat16, leave {kv_dtype} "
        "at its default, or choose a checkpoint quantized for this GPU.",
        r"bfloat16 is (only|not) supported | not support (bfloat16|bf16|fp8|float16)(?!.*(fall|casting|marlin))"
        r" | not supported (for|on) .{0,8}the current gpu | fp8\w* (kv cache |data type )?(is )?not supported"
        r" | float16 is not supported for | not implemented for '(bfloat16|half|float8) | \.bf16' requires"
        r" | no valid attention backend | unsupported (data ?type|dtype) | requires (compute )?capability"
        r" | not supported for quantization method | no compiled \w+ for | requires sm>="
        r" | no \w+ (moe )?backend supports | failed to find a kernel that can implement | only supports? (fp16|bf16)",
    ),
    Kind(
        "remote_code",
        "The model brings its own Python code. Read it, and if you trust it add --trust-remote-code.",
        r"contains custom code | requires you to execute the"
        r" | (set|setting|pass|using|use) (the \w+ )?.?-*trust.remote.code",
    ),
    Kind(
        "broken_install",
        "FlashInfer fetches compiled kernels as it starts, and could not. Give it the network once, or install the "
        "package flashinfer-cubin of the same release.",
        r"failed to (down)?load.*cubin",
    ),
    Kind(
        "model_access",
        "The tokenizer fetches its vocabulary from OpenAI's servers as it starts, apart from the model. Without a "
        "network, copy the .tiktoken files to a folder and set TIKTOKEN_ENCODINGS_BASE to it; for tiktoken itself, "
        "copy its cache and set TIKTOKEN_CACHE_DIR.",
        r"download\w* or load\w* vocab | host='openaipublic",
    ),
    Kind(
        "model_access",
        "The model's files could not be found or fetched. Check its name or path and the network. For a gated or "
        "private model, accept its licence and set HF_TOKEN.",
        r"gatedrepoerror | gated repo | 40[13] client error | 40[13] (forbidden|unauthorized).*(http|token)"
        r" | repositorynotfounderror | repository not found | revisionnotfounderror | localentrynotfounderror"
        r" | invalid repository id | not a valid model identifier | access to model .* is restricted | repo id must"
        r" | couldn't connect to .*(huggingface|load) | cannot find any model weights"
        r" | not appear to have a file named | can't load the configuration | offlinemodeisenabled"
        r" | failed to download | error (while )?downloading | no file named"
        r" | can't load (the )?(tokenizer|model|\w+ processor)"
        r" | host='(\S*huggingface|hf-mirror|\S*\.hf\.co|\S*modelscope) | 429 (client error|too many)"
        r" | cas service error | incorrect path_or_model_id | no supported config format | hfvalidationerror"
        r" | entrynotfounderror | invalid (user token|credentials in authorization) | could not locate the \S+ inside"
        r" | no such file or directory: \S*(/config\.json|/tokenizer[\w.]*|/params\.json) | not a local folder",
    ),
    Kind(
        "unsupported_model",
        "This release does not know the model's architecture. Upgrade the engine and its transformers, or try another "
        "engine.",
        r"not recognize this architecture | architectures? .* (are|is) not supported | unrecognized model in"
        r" | unsupported (model )?architecture(?!\n) | unrecognized configuration class | has no \w+ implementation"
        r" | can ?not found rewrite for | model type .* (is )?not supported | unsupported model type"
        r" | could not find model architecture | no model architectures are specified"
        r" | architecture \S+ is not supported | not compatible with (vllm|sglang)"
        r" | tokenizer class \S+ does not exist",
    ),
    Kind(
        "bad_flag",
        "The engine refuses a flag or its value. Check the command against this release's --help.",
        r"unrecognized arguments | error: argument | ambiguous option | arguments are required | no such option"
        r" | not match the quantization method | unknown quantization method"
        r" | input should be (a valid|less|greater)(?!.*'body')",
    ),
    Kind(
        "bad_flag",
        "A parser needs tokens that this model's tokenizer lacks. Give --reasoning-parser and --tool-call-parser the "
        "values that the model's card names, or remove them. If they worked before, go back to that release.",
        r"(parser|extractor) could not locate | think\w*[ _]token.* (must|not found|not in)"
        r" | (reasoning|thinking|tool.call) (start|end)\S* tokens?\b.* (must|not found|not in)",
        only_at_start=True,
    ),
    Kind(
        "port_in_use",
        "Another process has the port. Stop it, or choose another with {port}.",
        r"address already in use | eaddrinuse | port \d+ is (already in use|not available)(?!, trying)",
    ),
    Kind(
        "driver_mismatch",
        "The driver does not match the CUDA release that the engine was built for. Update the driver and reboot, or "
        "install a build of the engine for this driver. In a container, check LD_LIBRARY_PATH for a stale cuda-compat.",
        r"driver on your system is too old | driver version is insufficient | driver/library version mismatch"
        r" | error 80[34]: | kernel image is invalid | unsupported toolchain | unsupported display driver"
        r" | forward compatibility was attempted | unsatisfied condition: cuda | requires a newer driver"
        r" | nvmlerror_(librmversionmismatch|functionnotfound) | undefined symbol: cu[a-z]+(_v\d)?\n",
    ),
    Kind(
        "driver_mismatch",
        "The engine was built for another major release of CUDA than its torch, or than this machine has. Install the "
        "engine and torch together in a new environment, for a CUDA release that nvidia-smi allows.",
        r"libcudart\.so\S* cannot open",
    ),
    Kind("driver_mismatch", _OTHER_GPU, r"no kernel image is available"),
    Kind(
        "unsupported_gpu",
        _OTHER_GPU,
        r"not compatible with the current pytorch | unsupported gpu architecture | unsupported cuda arch"
        r" | unknown cuda arch | not defined for option 'gpu-name' | does not support \.target"
        r" | no supported cuda arch | is not a recognized processor | computecapability not supported"
        r" | invalid value for --gpu-architecture | only supports? (sm_?\d+|ampere|hopper)"
        r" | requires (gpus with )?sm_?[78] | invalid device function | requires \.target sm"
        r" | no longer supports this gpu | unsupported architecture\n | llvm error: cannot select"
        r" | too old to be supported by the triton | sm ?\d+(\.x)? requires cuda | only supported on .{0,30}capability",
    ),
    Kind(
        "fabric_manager",
        "On a machine with NVSwitch, CUDA waits for NVIDIA's Fabric Manager. On the host, install the release that "
        "matches the driver exactly, and run `systemctl enable --now nvidia-fabricmanager`.",
        r"error 802 | system not yet initialized | cuda_?error_?system_?not_?ready | fabric ?manager.* (not|fail)",
    ),
    Kind(
        "gpu_fault",
        "The GPU itself reports a fault, which no flag will mend. Look for Xid lines in dmesg, reboot the machine, "
        "and if it comes back use another GPU.",
        r"uncorrectable (ecc|nvlink) | fallen off the bus | gpu is lost | gpu requires reset | nvrm: xid"
        r" | unable to determine the device handle",
    ),
    Kind(
        "no_gpu",
        "The engine sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container --gpus all.",
        r"failed to infer device type | no cuda gpus are available | no cuda-capable device | found no nvidia driver"
        r" | no accelerator | libcuda\.so\S* cannot open | not compiled with cuda | could not select device driver"
        r" | cuda is not available\. *\n | failed to initialize nvml | no hip gpus"
        r" | cuda (unknown error|driver initialization failed) | unexpected error from cudagetdevicecount"
        r" | libcuda\.so cannot found | 0 active drivers | nvmlerror_(drivernotloaded|librarynotfound)"
        r" | device string must not be empty | nvidia-container-cli: \w+ error | unresolvable cdi devices",
    ),
    Kind(
        "missing_compiler",
        "Triton compiles C code as the engine starts. Install gcc and the headers of the engine's Python (python3-dev "
        "or python3-devel), or use the engine's image.",
        r"failed to find c compiler | python\.h: no such file | python\.h' file not found"
        r" | no such file or directory: '(\S*[/-])?(gcc|cc|clang)' | \b(gcc|cc): (command )?not found",
    ),
    Kind(
        "missing_compiler",
        "This launch compiles kernels as it starts. Install g++, ninja and the whole CUDA toolkit of the release that "
        "the engine's torch was built for, and point CUDA_HOME at it; or use the engine's image.",
        r"could not find (nvcc|cuda installation) | (nvcc|ninja|\+\+|ptxas)'?: (command )?(not found|no such file)"
        r" | no working c\+\+ compiler | failed to find c\+\+ compiler | cuda_home (environment variable )?is not set"
        r" | ninja is required | no such file or directory: '\S*(nvcc|ninja|\+\+|ptxas|cuobjdump)' | cannot find ptxas"
        r" | fatal error: \S+: no such file | cannot find (-l\w+|crt\w+\.o) | nvcc fatal | unsupported gnu version"
        r" | cannot execute .cc1 | cuda_home is not none | toolkit headers are incompatible"
        r" | nvcc version (should|must) | cannot open source file | exists\(nvcc_path",
    ),
    Kind(
        "corrupt_checkpoint",
        "A file of the model is cut short, missing, or only a Git LFS pointer. Compare the files' sizes with the "
        "source's, and fetch them again with `hf download --force-download` or `git lfs pull`.",
        r"while deserializing header | headertoo(large|small) | metadataincompletebuffer | invalidheader"
        r" | incomplete metadata | pytorchstreamreader failed | invalid load key | pickle data was truncated"
        r" | not a valid json file | consistency check failed | gguf magic invalid | could not parse modelproto"
        r" | model_proto->parsefromarray | no such file or directory.*\.safetensors | without having git-lfs"
        r" | expected value at line 1 column 1 | eof while parsing | unable to load (weights|vocabulary) from"
        r" | referenced in .*index.* (missing|not found)",
    ),
    Kind(
        "bad_environment_variable",
        "The engine cannot use the value of this environment variable. Correct or unset it. Kubernetes sets NAME_PORT "
        "for every Service, so rename a Service called vllm or sglang, or set enableServiceLinks: false.",
        r"appears to be a uri | invalid literal for int.*'tcp://",
    ),
    Kind(
        "bad_environment_variable",
        "CUDA_VISIBLE_DEVICES holds what the engine cannot read. Give it the GPUs' numbers, such as 0,1, or unset it.",
        r"invalid literal for int.*'(gpu|mig)- | cuda_visible_devices is set to empty",
    ),
    Kind(
        "bad_environment_variable",
        "A request to the server's own address went to a proxy. Add 127.0.0.1, localhost and 0.0.0.0 to no_proxy, or "
        "unset http_proxy.",
        r"res=<response \[(403|407|50[234])\]",
    ),
    Kind(
        "cuda_before_fork",
        "CUDA was in use before the engine forked its workers. For vLLM, set VLLM_WORKER_MULTIPROC_METHOD=spawn. In a "
        'script, start the engine under `if __name__ == "__main__":`.',
        r"re-initialize cuda in forked | finished its bootstrapping phase | attempt has been made to start a new",
    ),
    Kind(
        "broken_install",
        "The build uses instructions that this processor lacks. Install one for this processor, or build it here.",
        r"illegal instruction +\(core | fatal python error: illegal instruction | exec format error",
    ),
    Kind(
        "disk_full",
        "A disk is full. Make room, or point HF_HOME and TMPDIR at a larger one.",
        r"no space left on device | disk quota exceeded",
    ),
    Kind(
        "kernel_crash",
        "A GPU kernel failed. Try without CUDA graphs ({eager}), another attention backend or another release. "
        "CUDA_LAUNCH_BLOCKING=1 shows which kernel it was.",
        r"cuda (runtime )?error: | illegal (memory access|instruction) | device-side assert | misaligned address"
        r" | unspecified launch failure | cublas_status_ | triton error | when stream is capturing"
        r" | previous error during capture | segmentation fault | segfault encountered | out of resource: shared"
        r" | cudnn_status_ | cuda driver error | memory access fault by gpu | cudart error",
    ),
    Kind(
        "rendezvous",
        "The engine's processes could not find each other. Check that every node was started with the same address "
        "and port of the first node, and that it reaches them. Name the network interface in GLOO_SOCKET_IFNAME and "
        "NCCL_SOCKET_IFNAME (lo on one machine), and for vLLM set VLLM_HOST_IP to each node's own address.",
        r"connectfullmesh | client socket has (timed out|failed) | server socket has failed | diststoreerror"
        r" | distnetworkerror(?!.*(recv|reset|broken)) | waiting for clients | rendezvous\w*(error|timeout)"
        r" | store based barrier | wait timeout after | socket timeout | unable to find (address|interface) for"
        r" | no socket interface found | retrieving ncclunique | every node should have a unique ip"
        r" | did not receive response from front-end | failed to connect to gcs | any running ray instance"
        r" | cannot provide a placement group | no available node types | master node .* is missing"
        r" | gloo/transport.*(refused|timed? ?out|unreachable|ss_family) | gloo.*cannot assign requested",
        Rank.SYMPTOM,
        only_at_start=True,
    ),
    Kind(
        "slow_start",
        "vLLM gave up on a start that was only slow, as a download or a first compile is. Raise "
        "VLLM_ENGINE_READY_TIMEOUT_S.",
        r"timed out waiting for engine core processes to start",
        Rank.SYMPTOM,
    ),
    Kind(
        "hang",
        "The engine stopped making progress. Look at the last lines before this one, and at `py-spy dump` of a "
        "worker. With several GPUs, try NCCL_P2P_DISABLE=1; then try without CUDA graphs ({eager}).",
        r"watchdog timeout | collective operation timeout | watchdog got stuck | timed out waiting for"
        r" | engine iteration timed out | rpc call to \w+ timed out | no heartbeat received | raychanneltimeouterror",
        Rank.SYMPTOM,
    ),
    Kind(
        "nccl",
        "The GPUs cannot talk to each other. Run again with NCCL_DEBUG=INFO for the reason; try NCCL_P2P_DISABLE=1, "
        "and across nodes set NCCL_SOCKET_IFNAME.",
        r"nccl error | nccl(system|internal|unhandledcuda|remote)error | nccl communicator was aborted"
        r" | mismatch between collectives | nvshmem\S* .*(failed|non-zero status)"
        r" | nccl warn .*(cuda failure|connect.* (failed|refused|closed))",
        Rank.SYMPTOM,
    ),
    Kind(
        "host_out_of_memory",
        "The process was killed, most often for want of RAM. Check dmesg or the container's memory limit.",
        r"\nkilled\n | \d killed\s | exit(ed with)? code:? 137",
        Rank.SYMPTOM,
    ),
    Kind(
        "stopped_early",
        "It was told to stop before it was up. Under Kubernetes that is most often a probe that ran out: give the "
        "container a startupProbe that allows for the download, the loading and the compiling.",
        r"keyboardinterrupt: terminated | (startup|liveness) probe failed",
        Rank.SYMPTOM,
        only_at_start=True,
    ),
    Kind(
        "permission_denied",
        "The engine's user may not use this path. Give it the right, or point HOME, HF_HOME and XDG_CACHE_HOME at a "
        "folder that it may write to. In a container, the user also needs a name: set USER.",
        r"permissionerror | permission denied | read-only file system | getpwuid\(\): uid | no username set in"
        r" | failed to map segment from shared",
        Rank.BROAD,
    ),
    Kind(
        "host_limit",
        "A limit of the system was reached. Raise the open files (ulimit -n), the processes (ulimit -u, or the "
        "container's --pids-limit) or the locked memory (ulimit -l), whichever the line names.",
        r"too many open files | can't start new thread | thread creation failed | pthread_create failed"
        r" | resource temporarily unavailable | ibv_reg_mr\w* failed",
        Rank.BROAD,
    ),
    Kind(
        "model_access",
        "The model's files could not be loaded. Check its folder, the network, the proxy and its certificates, or "
        "download the model first and set HF_HUB_OFFLINE=1.",
        r"certificate_verify_failed | proxyerror | failure in name resolution | hfhubhttperror"
        r" | failed to load the tokenizer",
        Rank.BROAD,
        r"huggingface_hub/|modelscope/",
        only_at_start=True,
    ),
    Kind(
        "stale_cache",
        "A cache of compiled kernels is damaged, or shared by engines that start at once. Delete ~/.triton/cache, "
        "~/.cache/vllm/torch_compile_cache and ~/.cache/flashinfer, and give each engine folders of its own.",
        r"(no such file|stale file|not empty|too short).*(\.triton/|torch_compile_cache|torchinductor_|cached_ops)"
        r" | (\.triton/|torch_compile_cache|torchinductor_|cached_ops).*(no such file|too short) | stale file handle",
        Rank.BROAD,
        r"triton/runtime/cache\.py|_inductor/codecache\.py in (load|_load|_lookup)",
    ),
    Kind(
        "missing_compiler",
        "A kernel failed to compile, and the compiler's own message is above this line. Most often gcc, Python's "
        "headers or a part of the CUDA toolkit is missing or too old. Install it, or use the engine's image.",
        r"ninja build failed | ninja: build stopped | error building extension | cppcompileerror | nvcc compilation"
        r" | command '\[?'?\S*(gcc|cc|\+\+|ninja|clang)'.* (returned|failed)",
        Rank.BROAD,
    ),
    Kind(
        "broken_install",
        "A system library is missing. Install the package that holds it (libnuma.so.1 is in libnuma1, for one), or "
        "add its folder to LD_LIBRARY_PATH.",
        r"cannot open shared object | version .(glibc|cxxabi)\w*_[\d.]+' not found | could not load libtorchcodec",
        Rank.BROAD,
    ),
    Kind(
        "broken_install",
        "A package is missing. Install it into the engine's own Python, or install the engine anew with `autotune "
        "engine install`.",
        r"no module named | packagenotfounderror | pip install | please install | (is|are) not installed"
        r" | to be installed | not found in your environment | executable file not found | command not found",
        Rank.BROAD,
    ),
    Kind(
        "broken_install",
        "The installed packages do not go together: most often torch, transformers or a package of kernels is not the "
        "release that the engine needs. Install the engine anew in an empty environment, as `autotune engine install` "
        "does, or use its image.",
        r"importerror | undefined symbol | cannot import name | could not import module | failed to import"
        r" | module '\S+' has no attribute | '_opnamespace' | operator \S+ does not exist | dll load failed"
        r" | (tokenizer\w*|tokenizersbackend|processor)'? (object )?has no attribute | unexpected keyword argument"
        r" | binary incompatibility | compiled using numpy 1 | numpy is not available | could not load any \w+ library"
        r" | already used by a transformers config | less than the minimum required version | failed to be inspected"
        r" | version \S+ does not match | compiled with different cuda | incompatible function arguments"
        r" | did not match any variant of untagged | duplicate template name | descriptors cannot (not )?be created"
        r" | (requires?|upgrade( to)?|need) .?(transformers|torch|triton|numpy|flashinfer)\S* ?(>|<|==|to |version)"
        r" | [<>=]=? ?\d[\w.]* is required | but (found|you have) \S+ ?(==|\d+\.\d+\.) | versionconflict"
        r" | version mismatch | (incompatible|unsupported) \w+ version | versions? (are|is) (not |in)compatible",
        Rank.BROAD,
        r" in <module>$|importlib",
    ),
    Kind(
        "weights_mismatch",
        "The checkpoint's tensors are not those that the engine expects of this model. Check that all its files are "
        "there and belong to its config.json, that an adapter was merged, and that this release knows its "
        "quantization. A newer engine often does.",
        r"not initialized from checkpoint | no module or parameter named | size mismatch for"
        r" | attempted to load weight | keyerror: .\S*\.(\w*weight\w*|bias|\w*scales?\w*|qzeros|g_idx).\n"
        r" | (missing|unexpected) keys?\b.*state | loaded_weight\.s | exceeds dimension size"
        r" | not found in params_dict | in loading state_dict | has no attribute '\w*(weight|scale|qzeros)",
        Rank.BROAD,
        r" in \w*(load_weights?|weight_loader\w*|load_\w+_weight|_load_module|_load_param|_load_w\d+)$",
        only_at_start=True,
    ),
    Kind(
        "unsupported_model",
        "This release cannot read the model's config.json. Upgrade the engine and its transformers. If the file was "
        "edited or written by another release of transformers, compare it with the original.",
        r"config'? (object )?has no attribute | rope_(scaling|parameters)\W+(must|should)"
        r" | unknown rope (scaling )?type",
        Rank.BROAD,
        only_at_start=True,
    ),
    Kind(
        "broken_install",
        "The engine called a package in a way that the installed release does not allow. Most often transformers, "
        "torch or the model's own code is newer or older than it expects. Install the releases that the engine pins, "
        "or use its image. If they are installed, it is a bug: try another release of the engine.",
        r"attributeerror: (?!'nonetype) | required (positional|keyword-only) argument | positional arguments? but"
        r" | got multiple values for | takes no (keyword )?arguments",
        Rank.BROAD,
        r"/transformers/(processing|image_processing|tokenization|modeling)_utils\w*\.py|/transformers_modules/",
        only_at_start=True,
    ),
    Kind(
        "weights_mismatch",
        "A tensor's shape is not what the engine expects of this model. Try a smaller {tp}, and without quantization "
        "or a draft model; then a newer release.",
        r"shape mismatch | shapes cannot be multiplied | size of tensor a | is invalid for input of size"
        r" | sizes of tensors must match | expanded size of the tensor",
        Rank.BROAD,
        only_at_start=True,
    ),
    Kind(
        "unreadable_file",
        "A file that the engine reads is empty, cut short or on a failing disk; the traceback shows which. Download "
        "it again if it is the model's, and delete it if it is in a cache.",
        r"jsondecodeerror | unpicklingerror | ran out of input | codec can't decode | input/output error",
        Rank.BROAD,
        only_at_start=True,
    ),
    Kind(
        "bad_flag",
        "The address that it is to listen on is not this machine's or this container's. Give it 127.0.0.1, or 0.0.0.0 "
        "to be reached from outside.",
        r"cannot assign requested address",
        Rank.BROAD,
        only_at_start=True,
    ),
    Kind(
        "kernel_crash",
        "It failed while it compiled the model or recorded CUDA graphs. Try once without them ({eager}), which is "
        "slower; then another attention backend or another release.",
        r"capture \w*.?\w* graph failed | torch\._(inductor|dynamo)\.exc | compilationerror | ptxas(error| fatal)"
        r" | passmanager::run failed | hip error: ",
        Rank.BROAD,
    ),
    Kind(
        "bad_environment_variable",
        "The engine refuses this environment variable, or its value. Correct or unset it.",
        r"environment variable(?!.*(allow|debug)) | invalid value '.*' for (vllm|sglang)_"
        r" | unrecognized cachingallocator | error: (vllm|sglang|sgl|nccl|pytorch)_[a-z\d_]+\b | expandable.segments",
        Rank.BROAD,
        r"vllm/envs\.py|srt/environ\.py",
        only_at_start=True,
    ),
    Kind(
        "bad_flag",
        "The engine refuses a setting, alone or beside the others and this model. Change or remove it.",
        r"\n(value error|assertion failed), | (?<![\w-])--[a-z]+[a-z-]+ | mutually exclusive"
        r" | invalid (choice|[\w ]+ parser)"
        r" | (must|should|cannot|can only) (not )?(be|have|match|specify|use|set|equal) | requires?\b | is required"
        r" | not (yet |currently )?(supported|compatible|allowed) | (not|only) (yet |currently )?supports?\b"
        r" | incompatible with | (valueerror|assertionerror|notimplementederror): (invalid|unknown|unsupported)"
        r" | only (\w+ )?(supported|used|valid\w*|available|works|allowed) | can not be | to be one of"
        r" | [,;] (but )?got\b | (dis|en)abled,? but | cannot find the config file for | appears path-like",
        Rank.BROAD,
        r"vllm/config(\.py|/)|arg_utils\.py|cli_args\.py|server_args\.py|arg_groups/|lmdeploy/messages\.py",
        only_at_start=True,
    ),
    Kind(
        "hang",
        "The log ends as the GPUs first talk to each other. If it has stood there for minutes, try "
        "NCCL_P2P_DISABLE=1. If that helps, turn off ACS or the IOMMU on the host. NCCL_DEBUG=INFO shows more.",
        r"is using nccl==",
        Rank.STALL,
        only_at_start=True,
    ),
    Kind(
        "rendezvous",
        "The log ends while it waits for other processes or GPUs. If it has stood there for minutes, check that every "
        "node was started and reaches this one, and that the parallel sizes ask for no more GPUs than there are.",
        r"waiting for creating a placement group | core engine proc\S* to connect | init torch distributed begin",
        Rank.STALL,
        only_at_start=True,
    ),
    Kind(
        "context_truncated",
        "It serves a shorter context than was asked for. Raise {memory}, use more GPUs by raising {tp}, or set "
        "{context} to what you need.",
        r"session_len.? (is |was )?truncated | no enough blocks for",
        Rank.NOTICE,
    ),
    Kind(
        "backend_fallback",
        "It runs another backend than was asked for, usually a slower one. Mend the install or choose a model that "
        "the backend supports; or name the backend that you want.",
        r"fall(ing)? ?back to (the )?(pytorch (engine|backend)|transformers)",
        Rank.NOTICE,
    ),
    Kind(
        "slow_kernels",
        "It runs without some of its fast kernels. Install what the line names, or use the engine's image.",
        r"kernels are disabled:",
        Rank.NOTICE,
    ),
    Kind(
        "context_too_long",
        "Requests were refused for their length. Shorten them, or raise {context}.",
        r"maximum context length is | longer than the (model's context|maximum model) length"
        r" | smaller than the model context length | requested token count exceeds",
        Rank.NOTICE,
    ),
)
UNKNOWN = Kind(
    "unknown", "autotune does not know this error. Read the lines before it, and search the engine's issues for it.", ""
)
