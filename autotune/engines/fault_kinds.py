"""The kinds of fault that engines log, each with its wordings and its remedy."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Kind:
    cause: str
    # Names the engine's flags by their roles.
    remedy: str
    # Lower-case patterns, divided by " | ". Each is searched alone, which is fast if it begins with plain text.
    wordings: str
    # A symptom is what the other processes report once one has died. A notice leaves the server running.
    rank: Literal["root", "symptom", "notice"] = "root"


# A line belongs to the first kind that matches it.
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
        "Too little is left for the KV cache. Raise {memory}, lower {context}, or use more GPUs with {tp}.",
        r"no available memory for (the )?(kv )?cache | can be stored in (the )?kv.cache | kv.cache is needed"
        r" | than the available kv.cache | enough (\w+ )?memory for (the )?kv"
        r" | insufficient (\w+ )?memory for (the )?kv | available kv cache memory: - | kv.cache (\w+ ){0,2}too small",
    ),
    Kind(
        "shared_memory",
        "/dev/shm is too small. Start the container with --ipc=host or a larger --shm-size; on Kubernetes, mount "
        "an emptyDir with medium Memory there.",
        r"creating shared memory | attaching to shared memory | space (left )?(in|on) .*/dev/shm | bus error"
        r" | /dev/shm.*(no space|failed|too small) | failed to (extend|create|open|allocate) (/dev/shm|shared memory)"
        r" | insufficient shared memory | unable to (write to|open|mmap) .*(</torch_|shared memory) | sigbus",
    ),
    Kind(
        "host_out_of_memory",
        "The host ran out of RAM. Give the process or its container more, or run fewer engines at once. "
        "On the CPU, lower {memory}.",
        r"oomkilled | oom-kill | out of memory: kill | cannot allocate memory | defaultcpuallocator | std::bad_alloc"
        r" | running low on memory | \nmemoryerror",
    ),
    Kind(
        "out_of_memory",
        "The GPU ran out of memory. Lower {memory}, {batch} or {token_budget}. If it was still loading weights, "
        "use more GPUs with {tp}, or a quantized checkpoint.",
        r"out of memory(?! happened) | outofmemoryerror | cuda_error_out_of_memory | cudaerrormemoryallocation"
        r" | cuda oom\b | _status_alloc_failed | not enough gpu memory",
    ),
    Kind(
        "context_too_long",
        "The model was not made for so long a context. Lower {context} to the model's limit, or leave it out.",
        r"(greater|larger) than the (derived|model's) (max|context)",
    ),
    Kind(
        "bad_parallelism",
        "The model cannot be cut this way over these GPUs. Choose a {tp} that divides its heads and its "
        "quantization blocks, and let the parallel sizes multiply to no more than the visible GPUs.",
        r"divisible by | rank \d+ is out of (bounds|range) | than the number of available gpus | invalid device ordinal"
        r" | required (gpus|devices) exceeds | not aligned with the quantized weight | duplicate gpu detected"
        r" | pipeline parallelism is (not|only) supported | % (self\.)?(tp|tensor_para|world_size)\w* == 0"
        r" | number of experts in the model must be | than (the )?total available cuda gpus",
    ),
    Kind(
        "unsupported_dtype",
        "This GPU or model lacks that number format. Use --dtype float16 on a GPU without bfloat16, leave "
        "{kv_dtype} at its default, or choose a checkpoint quantized for this GPU.",
        r"bfloat16 is (only|not) supported | not support (bfloat16|bf16|fp8|float16)(?!.*(fall|casting|marlin))"
        r" | not supported (for|on) .{0,8}the current gpu | fp8\w* (kv cache |data type )?(is )?not supported"
        r" | float16 is not supported for | not implemented for '(bfloat16|half|float8) | \.bf16' requires"
        r" | no valid attention backend | unsupported (data ?type|dtype) | requires (compute )?capability",
    ),
    Kind(
        "remote_code",
        "The model brings its own Python code. Read it, and if you trust it add --trust-remote-code.",
        r"contains custom code | requires you to execute the"
        r" | (set|setting|pass|using|use) (the \w+ )?.?-*trust.remote.code",
    ),
    Kind(
        "model_access",
        "The model's files cannot be had. Check its name or path and the network. For a gated or private model, "
        "accept its licence and set HF_TOKEN.",
        r"gatedrepoerror | gated repo | 40[13] client error | 40[13] (forbidden|unauthorized).*(http|token)"
        r" | repositorynotfounderror | repository not found | revisionnotfounderror | localentrynotfounderror"
        r" | invalid repository id | not a valid model identifier | access to model .* is restricted"
        r" | repo id must | couldn't connect to .*(huggingface|load) | cannot find any model weights"
        r" | not appear to have a file named | can't load the configuration | offlinemodeisenabled",
    ),
    Kind(
        "unsupported_model",
        "This release does not know the model's architecture. Upgrade the engine and its transformers, or try "
        "another engine.",
        r"not recognize this architecture | architectures? .* (are|is) not supported | unrecognized model in"
        r" | unsupported (model )?architecture | unrecognized configuration class | has no \w+ implementation"
        r" | can ?not found rewrite for | model type .* (is )?not supported | unsupported model type",
    ),
    Kind(
        "bad_flag",
        "The engine refuses a flag or its value. Check the command against this release's --help.",
        r"unrecognized arguments | error: argument | ambiguous option | arguments are required | no such option"
        r" | not match the quantization method | unknown quantization method | input should be (a valid|less|greater)"
        r"(?!.*'body')",
    ),
    Kind(
        "port_in_use",
        "Another process has the port. Stop it, or choose another with {port}.",
        r"address already in use | eaddrinuse | port \d+ is (already in use|not available)(?!, trying)",
    ),
    Kind(
        "driver_mismatch",
        "The driver, the GPU and the engine's CUDA build do not go together. Update the driver and reboot, or "
        "install a build of the engine for this driver and GPU.",
        r"driver on your system is too old | driver version is insufficient | driver/library version mismatch"
        r" | no kernel image is available | unsupported toolchain | unsupported display driver"
        r" | forward compatibility was attempted | libcudart\.so\S* cannot open | unsatisfied condition: cuda",
    ),
    Kind(
        "no_gpu",
        "The engine sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container --gpus all.",
        r"failed to infer device type | no cuda gpus are available | no cuda-capable device | found no nvidia driver"
        r" | no accelerator | libcuda\.so\S* cannot open | not compiled with cuda",
    ),
    Kind(
        "no_compiler",
        "Triton builds its launcher as the engine starts. Install gcc and the headers of the engine's Python "
        "(python3-dev or python3-devel), or use the engine's image.",
        r"failed to find c compiler | python\.h: no such file | python\.h' file not found",
    ),
    Kind(
        "toolchain",
        "This configuration compiles kernels as it starts. Install g++, ninja and the CUDA toolkit and set CUDA_HOME, "
        "or use the engine's image.",
        r"could not find nvcc | nvcc'?: (command )?(not found|no such file)"
        r" | no working c\+\+ compiler | failed to find c\+\+ compiler | cuda_home environment variable is not set"
        r" | ninja is required | no such file or directory: '\S*(nvcc|ninja)'",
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
        r" | previous error during capture | segmentation fault | segfault encountered | out of resource: shared",
    ),
    Kind(
        "hang",
        "The engine stopped making progress. Look at the last lines before this one, and at `py-spy dump` of a "
        "worker. With several GPUs, try NCCL_P2P_DISABLE=1; then try without CUDA graphs ({eager}).",
        r"watchdog timeout | collective operation timeout | watchdog got stuck | timed out waiting for"
        r" | engine iteration timed out | rpc call to \w+ timed out | no heartbeat received",
        "symptom",
    ),
    Kind(
        "nccl",
        "The GPUs cannot talk to each other. Run again with NCCL_DEBUG=INFO for the reason; try NCCL_P2P_DISABLE=1, "
        "and across nodes set NCCL_SOCKET_IFNAME.",
        r"nccl error | nccl(system|internal|unhandledcuda|remote)error | nccl communicator was aborted"
        r" | nccl warn .*(cuda failure|connect.* (failed|refused|closed))",
        "symptom",
    ),
    Kind(
        "host_out_of_memory",
        "The process was killed, most often for want of RAM. Check dmesg or the container's memory limit.",
        r"\nkilled\n | \d killed\s | exit(ed with)? code:? 137",
        "symptom",
    ),
    Kind(
        "context_truncated",
        "It serves a shorter context than was asked for. Raise {memory}, use more GPUs with {tp}, or set {context} "
        "to what you need.",
        r"session_len.? (is |was )?truncated | no enough blocks for",
        "notice",
    ),
    Kind(
        "backend_fallback",
        "It runs another backend than was asked for, usually a slower one. Mend the install or choose a model that "
        "the backend supports; or name the backend that you want.",
        r"fall(ing)? ?back to (the )?(pytorch (engine|backend)|transformers)",
        "notice",
    ),
    Kind(
        "slow_kernels",
        "It runs without some of its fast kernels. Install what the line names, or use the engine's image.",
        r"kernels are disabled:",
        "notice",
    ),
    Kind(
        "context_too_long",
        "Requests were refused for their length. Shorten them, or raise {context}.",
        r"maximum context length is | longer than the (model's context|maximum model) length"
        r" | smaller than the model context length | requested token count exceeds",
        "notice",
    ),
)
UNKNOWN = Kind("unknown", "autotune does not know this error. Read the log above it, and search for it.", "")
