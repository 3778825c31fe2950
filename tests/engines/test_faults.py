import time

import pytest

from autotune.engines import ENGINES
from autotune.engines.faults import guess_engine, read_faults

WORDINGS = {
    "kv_too_small": [
        "ValueError: The model's max seq len (8192) is larger than the maximum number of tokens that can be stored in "
        "KV cache (3664).",
        "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`",
        "ValueError: Available memory on node 0 (21.66/23.54 GiB) on kv cache allocation is less than requested "
        "memory for kv (-1.04/0.02 GiB).",
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
        "AssertionError: No enough gpu memory for kv cache.",
        "[TM][ERROR] cache out of memory, no request can be admitted",
    ],
    "out_of_memory": [
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.96 GiB.",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "  what():  [TM][ERROR] CUDA runtime error: out of memory allocator.h:246",
        "NCCL WARN Cuda failure 2 'out of memory'",
    ],
    "gpu_busy": [
        "ValueError: Free memory on device (3.1/23.5 GiB) on startup is less than desired GPU memory utilization",
        "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "RuntimeError: The memory capacity is unbalanced. Some GPUs may be occupied by other processes.",
    ],
    "context_too_long": ["ValueError: User-specified context_length (9) is greater than the derived context_length"],
    "bad_parallelism": [
        "AssertionError: 28 is not divisible by 8",
        "ValueError: World size (4) is larger than the number of available GPUs (2) in this node.",
        "ValueError: The input size is not aligned with the quantized weight shape.",
        "RuntimeError: CUDA error: invalid device ordinal",
        "    assert num_attention_heads % tp == 0",
    ],
    "unsupported_dtype": [
        "ValueError: The quantization method fp8 is not supported for the current GPU. Minimum capability: 90.",
        "RuntimeError: ('Quantization scheme is not supported for ', 'the current GPU. Min capability: 80. ')",
        "ValueError(\"type fp8e4nv not supported in this architecture. The supported fp8 dtypes are ('fp8e5')\")",
    ],
    "shared_memory": [
        "NCCL WARN Error: failed to extend /dev/shm/nccl-x to 9637892 bytes",
        "RuntimeError: Insufficient space in /dev/shm: 160 MiB required",
        "Bus error (core dumped)",
    ],
    "model_access": [
        "OSError: You are trying to access a gated repo.",
        "requests.exceptions.HTTPError: 401 Client Error: Unauthorized",
        "huggingface_hub.errors.LocalEntryNotFoundError: Cannot find an appropriate cached snapshot folder",
    ],
    "unsupported_model": ["ValueError: Model architectures ['NewForCausalLM'] are not supported for now."],
    "no_compiler": [
        "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.",
        "/tmp/tmpab/cuda_utils.c:6:10: fatal error: Python.h: No such file or directory\n"
        "subprocess.CalledProcessError: Command '['/usr/bin/gcc', 'cuda_utils.c']' returned non-zero exit status 1.",
    ],
    "toolchain": [
        "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist",
        "/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found",
        "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'",
        "InductorError: InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx",
    ],
    "slow_kernels": [
        "WARNING 01-02 03:04:05 [deep_gemm.py:175] DeepGEMM kernels are disabled: DeepGEMM JIT-compiles its kernels",
        "lmdeploy - WARNING - __init__.py:47 - For higher performance, please install FlashAttention-3 https://x",
    ],
    "remote_code": ["Please pass the argument `trust_remote_code=True` to allow custom code to be run."],
    "kernel_crash": ["RuntimeError: CUDA error: an illegal memory access was encountered", "Segmentation fault"],
    "hang": ["Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)", "Engine iteration timed out."],
    "bad_flag": ["vllm: error: unrecognized arguments: --x", "sglang serve: error: argument --dtype: invalid choice"],
    "port_in_use": ["ERROR:    [Errno 98] error while attempting to bind on address: address already in use"],
    "nccl": ["RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"],
    "driver_mismatch": ["RuntimeError: CUDA error: no kernel image is available for execution on the device"],
    "host_out_of_memory": ["Out of memory: Killed process 71 (python)", "MemoryError", "Killed"],
    "disk_full": ["OSError: [Errno 28] No space left on device"],
    "no_gpu": ["RuntimeError: Failed to infer device type", "RuntimeError: No CUDA GPUs are available"],
    "context_truncated": [
        "[TM][WARNING] No enough blocks for `session_len` (32768), `session_len` truncated to 9024.",
        "INFO 01-02 03:04:05 [kv.py:1] Auto-fit max_model_len: reduced from 32768 to 9024",
    ],
    "backend_fallback": ["2025-01-02 03:04:05,678 - lmdeploy - WARNING - archs.py:40 - Fallback to pytorch engine"],
}
HEALTHY = """\
(APIServer pid=1) INFO 01-02 03:04:05 [utils.py:1] non-default args: {'trust_remote_code': True}
[2025-01-02 03:04:05] server_args=ServerArgs(trust_remote_code=True, watchdog_timeout=300, nccl_port=None)
WARNING 01-02 03:04:05 [system_utils.py:2] This can cause fd limit errors like `OSError: [Errno 24] Too many open files`
WARNING 01-02 03:04:05 [_ops.py:2] Failed to import with ImportError('libcuda.so.1: cannot open shared object file')
WARNING 01-02 03:04:05 [config.py:2] Your device doesn't support torch.bfloat16. Falling back to torch.float16
host:7:7 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so. NCCL error handling is on
INFO 01-02 03:04:05 [shm.py:3] No available shared memory broadcast block found in 60 seconds.
INFO 01-02 03:04:05 [net.py:3] Port 8000 is already in use, trying port 8001
INFO:     Application startup complete.
[2025-01-02 03:04:05] Receive: obj=GenerateReqInput(text='Why RuntimeError: CUDA out of memory?')
INFO 01-02 03:04:05 [logger.py:4] Received request a: prompt: 'ValueError: maximum context length is 4'
INFO:     127.0.0.1:5 - "GET /v1/models HTTP/1.1" 401 Unauthorized
"""
SHUTDOWN = """\
(APIServer pid=1) INFO 01-02 03:04:05 [core_client.py:770] [shutdown] MPClient: start timeout=0s
(APIServer pid=1) ERROR 01-02 03:04:05 [async_llm.py:906] AsyncLLM output_handler failed.
(APIServer pid=1) ERROR 01-02 03:04:05 [async_llm.py:906] EngineDeadError: EngineCore encountered an issue.
"""
WORKER = "\x1b[1;36m(Worker_TP1 pid=71)\x1b[0;0m ERROR 01-02 03:04:05 [executor.py:597] "
NCCL = "[rank0]: torch.distributed.DistBackendError: NCCL error: remote process exited\n"
WRAPPERS = "BrokenPipeError: [Errno 32] Broken pipe\nRuntimeError: Engine core initialization failed.\n"


def faults(log):
    return read_faults(log, ENGINES.values())


def causes(log):
    return [finding.cause for finding in faults(log)]


@pytest.mark.parametrize(("cause", "line"), [(cause, line) for cause, lines in WORDINGS.items() for line in lines])
def test_each_wording_gets_its_cause(cause, line):
    assert causes(line) == [cause]
    assert causes(HEALTHY + line) == [cause]


def test_a_healthy_log_gives_nothing():
    assert causes("") == causes(HEALTHY) == causes(HEALTHY + SHUTDOWN) == []


def test_the_root_cause_comes_before_its_symptoms_wherever_they_stand():
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 MiB."
    source = f'{WORKER}  File "a.py", line 1, in f\n{WORKER}    raise ValueError("x must be divisible by y")\n'
    found = faults(NCCL + source + f"{WORKER}{error}\n{WORKER}CUDA out of memory again\n" + WRAPPERS)
    assert [finding.cause for finding in found] == ["out_of_memory", "nccl"]
    assert found[0].evidence == error


def test_an_unknown_error_is_the_first_exception_and_not_its_wrapper():
    log = f"{WORKER}WorkerProc failed to start.\n{WRAPPERS}{WORKER}KeyError: 'layers.0.w'\n{NCCL}TypeError: later"
    first, second = faults(log)
    assert (first.cause, first.evidence, second.cause) == ("unknown", "KeyError: 'layers.0.w'", "nccl")


def test_a_wrapper_alone_is_still_an_error():
    assert causes("RuntimeError: Engine core initialization failed. See root cause above.") == ["unknown"]


def test_a_crash_comes_before_a_notice():
    found = faults("Fallback to pytorch engine because turbomind is not built.\nKeyError: 'a'")
    assert [(finding.cause, finding.severity) for finding in found] == [
        ("unknown", "error"),
        ("backend_fallback", "warning"),
    ]


def test_remedies_name_the_flags_of_the_engine_in_the_log():
    assert "Raise --mem-fraction-static" in faults(WORDINGS["kv_too_small"][3])[0].remedy
    assert "Lower --mem-fraction-static" in faults("Capture cuda graph failed: CUDA out of memory.")[0].remedy
    assert "Lower --cache-max-entry-count" in faults(WORDINGS["out_of_memory"][2])[0].remedy
    assert "Lower --gpu-memory-utilization" in read_faults("CUDA out of memory", [ENGINES["vllm"]])[0].remedy
    assert "Lower the memory fraction" in faults("CUDA out of memory")[0].remedy
    assert guess_engine("nothing of note", ENGINES.values()) is None


def test_evidence_is_short_and_holds_no_token_or_control_character():
    (finding,) = faults(f"GatedRepoError: token hf_{'a' * 30} \x07\x1b]0;title " + "x " * 10**5)
    assert "hf_a" not in finding.evidence
    assert finding.evidence.isprintable() and len(finding.evidence) <= 400


def test_a_long_log_is_read_quickly():
    chatter = "".join(f"INFO 01-02 03:04:05 [a.py:1] Added request cmpl-{n:032x}.\n" for n in range(100_000))
    started = time.process_time()
    assert causes(chatter + "CUDA out of memory\n" + chatter) == ["out_of_memory"]
    assert time.process_time() - started < 3


def test_a_fault_is_found_amid_endless_free_text():
    lines = [f"{n:05d}".translate(str.maketrans("0123456789", "ghijklmnop")) for n in range(50_000)]
    lines.insert(40_000, "AssertionError: 28 is not divisible by 8")
    assert causes("\n".join(lines)) == ["bad_parallelism"]
