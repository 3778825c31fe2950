import io
import tracemalloc

import pytest

from autotune.engines import ENGINES
from autotune.engines.faults import guess_engine, read_faults
from autotune.engines.log_lines import digest

# From the source of the engines and their libraries, and from public reports.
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
        "openai_harmony.HarmonyError: error downloading or loading vocab file",
        "OSError: You are trying to access a gated repo.",
        "requests.exceptions.HTTPError: 401 Client Error: Unauthorized",
        "huggingface_hub.errors.LocalEntryNotFoundError: Cannot find an appropriate cached snapshot folder",
    ],
    "unsupported_model": ["ValueError: Model architectures ['NewForCausalLM'] are not supported for now."],
    "missing_compiler": [
        "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.",
        "/tmp/tmpab/cuda_utils.c:6:10: fatal error: Python.h: No such file or directory\n"
        "subprocess.CalledProcessError: Command '['/usr/bin/gcc', 'cuda_utils.c']' returned non-zero exit status 1.",
        "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist",
        "/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found",
        "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'",
        "InductorError: InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx",
    ],
    "broken_install": [
        "ImportError: /venv/vllm/_C.abi3.so: undefined symbol: _ZN5torch3jit17parseSchemaOrNameERKSsb",
        "ImportError: libnuma.so.1: cannot open shared object file: No such file or directory",
        "ImportError: /lib/libgomp.so.1: cannot allocate memory in static TLS block",
        "ModuleNotFoundError: No module named '_turbomind'",
        "AttributeError: '_OpNamespace' '_C' object has no attribute 'silu_and_mul'",
        "AttributeError: module 'triton.language' has no attribute 'constexpr_function'",
        "RuntimeError: operator torchvision::nms does not exist",
        "ValueError: numpy.dtype size changed, may indicate binary incompatibility.",
        "Exception: sgl-kernel is installed with version 0.1, which is less than the minimum required version 0.3.",
        "RuntimeError: Failed to download cubin fmha/kernel.cubin",
        "Illegal instruction (core dumped)",
    ],
    "corrupt_checkpoint": [
        "safetensors_rust.SafetensorError: Error while deserializing header: header too large",
        "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory",
        "OSError: It looks like the config file at '/m/config.json' is not a valid JSON file.",
        "FileNotFoundError: No such file or directory: /m/model-00002-of-00004.safetensors",
    ],
    "unsupported_gpu": [
        "nvcc fatal   : Unsupported gpu architecture 'compute_120a'",
        "ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'",
        "RuntimeError: Assertion error (csrc/apis/gemm.hpp:89): Unsupported architecture",
        "RuntimeError: SGLang only supports sm75 and above.",
        "RuntimeError: FlashAttention only supports Ampere GPUs or newer.",
    ],
    "fabric_manager": [
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"
    ],
    "gpu_fault": ["RuntimeError: CUDA error: uncorrectable ECC error encountered"],
    "bad_environment_variable": [
        "ValueError: invalid literal for int() with base 10: 'tcp://192.0.2.1:80'",
        "ValueError: invalid literal for int() with base 10: 'MIG-1a2b'",
        "AssertionError: res=<Response [502]>, res.text=''",
    ],
    "cuda_before_fork": ["RuntimeError: Cannot re-initialize CUDA in forked subprocess."],
    "permission_denied": [
        "PermissionError: [Errno 13] Permission denied: '/.cache'",
        "KeyError: 'getpwuid(): uid not found: 9'",
    ],
    "host_limit": ["OSError: [Errno 24] Too many open files", "RuntimeError: can't start new thread"],
    "stale_cache": ["FileNotFoundError: [Errno 2] No such file or directory: '/root/.triton/cache/a/k.json.tmp'"],
    "slow_kernels": [
        "WARNING 01-02 03:04:05 [deep_gemm.py:175] DeepGEMM kernels are disabled: DeepGEMM JIT-compiles its kernels",
        "lmdeploy - WARNING - __init__.py:47 - For higher performance, please install FlashAttention-3 https://x",
    ],
    "remote_code": ["Please pass the argument `trust_remote_code=True` to allow custom code to be run."],
    "kernel_crash": [
        "Exception: Capture cuda graph failed: invalid argument",
        "torch._dynamo.exc.Unsupported: x",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "Segmentation fault",
    ],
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
# Once a server is up, such words are about a request, or about a peer that died.
AT_START = {
    "bad_flag": [
        "ValueError: --enable-return-routed-experts is incompatible with adaptive speculative verification.",
        "AssertionError: Speculative decoding is currently not supported with Flex Attention backend",
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for SpeculativeConfig\n"
        "  Value error, Expected num_speculative_tokens to be greater than zero (0). [type=value_error, input_value=1]",
        "KeyError: 'invalid tool call parser: qwen (chose from { hermes })'",
    ],
    "rendezvous": [
        "RuntimeError: Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:144] no error",
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined.",
        "torch.distributed.DistNetworkError: The client socket has timed out after 600000ms while trying to connect",
        "RuntimeError: Did not receive response from front-end process within 5 minutes",
    ],
    "weights_mismatch": [
        "ValueError: Following weights were not initialized from checkpoint: {'lm_head.weight'}",
        "KeyError: 'layers.0.mlp.down_proj.qweight'",
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x4096 and 1x8388608)",
        "ValueError: There is no module or parameter named 'base_model' in LlamaForCausalLM",
    ],
    "broken_install": ["AttributeError: 'dict' object has no attribute 'model_type'"],
    "unreadable_file": ["json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)"],
    "unsupported_model": ["AttributeError: 'Gemma3Config' object has no attribute 'vocab_size'"],
    "bad_environment_variable": ["ValueError: Invalid value 'x' for VLLM_KV_CACHE_LAYOUT. Valid options: ['NHD']."],
    "stopped_early": ["KeyboardInterrupt: terminated"],
}
SURVIVED = """\
[2025-01-02 03:04:05] Ignore import error when loading sglang.srt.models.x: No module named 'timm'
ERROR 01-02 03:04:05 [config.py:3] Failed to import Triton kernels. Error: No module named 'triton_kernels.routing'
ERROR 01-02 03:04:05 [config.py:3] Error retrieving safetensors: Repo id must be in the form 'repo_name'
[2025-01-02 03:04:05] Breakable CUDA graph is incompatible with --enable-lora; disabling prefill CUDA graph.
[2025-01-02 03:04:05] Available memory is less than required, reducing max_m to 8 to avoid out of memory
[W102 03:04:05.1 socket.cpp:7] [c10d] The client socket has failed to connect to [localhost]:5 (errno: 97).
"""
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


@pytest.mark.parametrize(("cause", "line"), [(cause, line) for cause, lines in AT_START.items() for line in lines])
def test_some_wordings_have_their_cause_only_at_the_start(cause, line):
    assert causes(line) == [cause]
    assert causes(SURVIVED + line + "\n" + NCCL + WRAPPERS)[0] == cause
    assert cause not in causes(HEALTHY + line)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ('vllm/config/vllm.py", line 9, in __post_init__', "bad_flag"),
        ('srt/layers/linear.py", line 9, in weight_loader', "weights_mismatch"),
        ('site-packages/triton/compiler/code.py", line 9, in <module>', "broken_install"),
        ('vllm/v1/worker/gpu_worker.py", line 9, in execute_model', "unknown"),
    ],
)
def test_an_error_without_telling_words_is_named_by_where_it_was_raised(place, cause):
    lines = ["Traceback (most recent call last):", f'  File "/venv/{place}', "    assert a, b", "AssertionError"]
    (finding,) = faults("".join(f"{WORKER}{line}\n" for line in lines) + WRAPPERS)
    assert finding.cause == cause and place.rpartition(" ")[2] in finding.evidence


@pytest.mark.parametrize(
    "form",
    [
        "Aug 19 18:34:27 host vllm[8727]: (EngineCore pid=8727) {}",
        '{{"log":"\\u001b[1;36m(APIServer pid=1)\\u001b[0;0m {}\\n","stream":"stderr","time":"2025-01-02T03:04:05Z"}}',
        "[rank0]:E0701 14:28:21.083000 911603 torch/_inductor/runtime/heuristics.py:539] [0/0] {}",
        "[pod/llm-0/server] 2025-10-09T04:13:06.6371779Z {}",
    ],
)
def test_a_collector_of_logs_hides_nothing(form):
    error = "ModuleNotFoundError: No module named 'zmq'"
    assert [(finding.cause, finding.evidence) for finding in faults(form.format(error))] == [("broken_install", error)]


def test_what_an_engine_survives_does_not_hide_what_killed_it():
    assert all(finding.severity == "warning" for finding in faults(SURVIVED))
    assert causes(SURVIVED + HEALTHY) == []
    assert [finding.severity for finding in faults("k.cu:1: fatal error: nvrtc.h: No such file\n" + HEALTHY)] == [
        "warning"
    ]
    assert causes(SURVIVED + "KeyError: 7")[0] == "unknown"
    assert causes("ImportError: cannot import name 'x'\nCUDA out of memory")[0] == "out_of_memory"


def test_a_start_that_got_no_further_is_a_warning():
    waiting = "INFO 01-02 03:04:05 [pynccl.py:70] vLLM is using nccl==2.26.2\n"
    assert [(finding.cause, finding.severity) for finding in faults(waiting)] == [("hang", "warning")]
    assert causes(waiting + "INFO 01-02 03:04:05 [runner.py:7] Starting to load model") == []


@pytest.mark.parametrize(
    ("line", "opening"),
    [
        (
            "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (856). Please lower max_num_seqs to "
            "at most 856 or increase gpu_memory_utilization.",
            'The engine says: "Please lower --max-num-seqs to at most 856 or increase --gpu-memory-utilization."',
        ),
        (
            "Assertion failed, In Mamba cache align mode, block_size (2096) must be <= max_num_batched_tokens (2048).",
            "The error is about --block-size and --max-num-batched-tokens.",
        ),
        ("AssertionError: invalid cache_max_entry_count", "The error is about --cache-max-entry-count."),
        ("ValueError: --gc-freeze-on-idle-secs must be >= 0.", "The error is about --gc-freeze-on-idle-secs."),
        ("nvcc fatal : Unknown option '--compress-mode=size'", "This launch compiles"),
    ],
)
def test_a_remedy_names_the_flags_that_the_engine_names(line, opening):
    assert faults(line)[0].remedy.startswith(opening)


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
    assert guess_engine(digest("nothing of note"), ENGINES.values()) is None


def test_evidence_is_short_and_holds_no_token_or_control_character():
    (finding,) = faults(f"GatedRepoError: token hf_{'a' * 30} \x07\x1b]0;title " + "x " * 10**5)
    assert "hf_a" not in finding.evidence
    assert finding.evidence.isprintable() and len(finding.evidence) <= 400


def test_a_fault_is_found_in_the_middle_of_a_long_log():
    chatter = "".join(f"INFO 01-02 03:04:05 [a.py:1] Added request cmpl-{n:032x}.\n" for n in range(30_000))
    assert causes(chatter + "CUDA out of memory\n" + chatter) == ["out_of_memory"]


def test_a_log_is_not_held_in_memory():
    class Endless(io.TextIOBase):
        lines = (f"KeyError: {'g' * (n % 300):x<40000}\n" for n in range(1500))

        def readline(self, _):
            return next(self.lines, "")

    tracemalloc.start()
    log = digest(Endless())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert log.lines and peak < 20e6, "of 60 MB"


def test_a_fault_is_found_amid_endless_free_text():
    lines = [f"KeyError: {n:0200}{'x' * 300}".translate(str.maketrans("0123456789", "ghijklmnop")) for n in range(9000)]
    lines.insert(7000, "AssertionError: 28 is not divisible by 8")
    assert causes("\n".join(lines)) == ["bad_parallelism"]
