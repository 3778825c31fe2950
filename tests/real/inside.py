"""Runs in an engine's own environment: `inside.py ENGINE` reads JSON on stdin, and prints what the engine made of it.

`inside.py serve api_server ...` is LMDeploy's real command line and HTTP layer over a stub of its inference core.
"""

import argparse
import asyncio
import contextlib
import copy
import dataclasses
import functools
import gc
import importlib.abc
import importlib.machinery
import json
import os
import re
import sys
import traceback
from unittest import mock

ROUTES = "/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/rerank"


def accept(requests, models):
    """Each body passes its route's model, which knows all its fields. A server has one model, and may ignore that."""
    for path, body in requests:
        assert body.keys() - {"model"} <= models[path].model_fields.keys(), (path, body)
        models[path](**body)


def each_launch(asked, check):
    """What `check` makes of each command under its own variables, or its error."""
    results = []
    for launch in asked["launches"]:
        with mock.patch.dict(os.environ, launch["environment"]):
            try:
                results.append({"parsed": check(launch["argv"], launch["card"])})
            except (Exception, SystemExit) as error:  # noqa: BLE001
                traceback.print_exc()
                results.append({"error": repr(error)[:600]})
    return results


def vllm(asked):
    on_card = cuda_platform()
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.pooling.embed.protocol import EmbeddingCompletionRequest
    from vllm.entrypoints.pooling.scoring.protocol import RerankRequest
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.selector import get_attn_backend

    models = CompletionRequest, ChatCompletionRequest, EmbeddingCompletionRequest, RerankRequest
    accept(asked["requests"], dict(zip(ROUTES, models, strict=True)))
    parser = make_arg_parser(FlexibleArgumentParser())
    parser._search_keyword = "all"

    def check(argv, card):
        if on_card["name"] != card["name"]:
            on_card.update(card)
            forget_the_card()
        parsed = parser.parse_args(argv[2:])
        validate_parsed_serve_args(parsed)
        parsed.model = parsed.model_tag
        arguments = AsyncEngineArgs.from_cli_args(copy.deepcopy(parsed))
        arguments.fail_on_environ_validation = True
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        model, heads = config.model_config, config.model_config.get_num_attention_heads(config.parallel_config)
        with set_current_vllm_config(config):
            cache = config.cache_config.cache_dtype
            get_attn_backend(model.get_head_size(), model.dtype, cache, use_mla=model.use_mla, num_heads=heads)
        return vars(parsed)

    return parser.format_help(), each_launch(asked, check)


def cuda_platform():
    """Gives vLLM its own CUDA platform, on eight of the card that the returned dictionary describes."""
    card = {"name": "H100", "capability": 9.0, "memory_gib": 80}
    kernels = "_C_stable_libtorch _moe_C_stable_libtorch vllm_flash_attn._vllm_fa2_C vllm_flash_attn._vllm_fa3_C"
    kernels += " _flashmla_C _flashmla_extension_C third_party.flashmla.flash_mla_interface"
    sys.meta_path.append(StubKernels("flashinfer"))
    sys.modules |= {f"vllm.{name}": mock.MagicMock() for name in kernels.split()}
    import torch

    torch.ops._C, torch.ops._moe_C = mock.MagicMock(), mock.MagicMock()
    torch.library.register_fake = mock.MagicMock()
    import vllm.platforms
    from vllm.platforms.cuda import DeviceCapability, NonNvmlCudaPlatform

    class Declared(NonNvmlCudaPlatform):
        get_device_capability = staticmethod(
            lambda device_id=0: DeviceCapability(*divmod(round(10 * card["capability"]), 10))
        )
        get_device_name = staticmethod(lambda device_id=0: card["name"])
        get_device_total_memory = staticmethod(lambda device_id=0: int(card["memory_gib"] * 2**30))
        device_count = staticmethod(lambda: 8)
        num_compute_units = staticmethod(lambda device_id=0: 132)
        is_integrated_gpu = staticmethod(lambda device_id=0: False)

    vllm.platforms.current_platform = Declared()
    importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface").FA4_AVAILABLE = True  # The CPU build lacks it.
    with mock.patch("torch.empty"):  # Its import takes a workspace on the GPU.
        importlib.import_module("vllm.v1.attention.backends.mla.cutlass_mla")
    return card


def forget_the_card():
    """vLLM remembers what it has found out about the GPU."""
    for each in gc.get_objects():
        if type(each) is functools._lru_cache_wrapper and re.match(
            r"vllm\.(v1\.att|platforms\.|utils\.fl)", each.__module__
        ):
            each.cache_clear()


def lmdeploy(asked):
    from lmdeploy.cli import run
    from lmdeploy.cli.cli import CLI
    from lmdeploy.pytorch.config import DistConfig
    from lmdeploy.serve.openai.protocol import ChatCompletionRequest
    from lmdeploy.turbomind.parallel_config import derive_parallel_config

    accept(asked["requests"], {"/v1/chat/completions": ChatCompletionRequest})

    def check(argv, card):
        arguments = CLI.parser.parse_args(argv[1:])
        arguments.run(arguments)
        config = serve.call_args.kwargs["backend_config"]
        if arguments.backend == "pytorch":
            DistConfig.from_engine_config(config)
        else:
            derive_parallel_config(config.dp, config.tp, config.ep, config.cp, None, 8)
        return vars(arguments) | {"config": type(config).__name__}

    with without_a_gpu(), mock.patch("lmdeploy.serve.openai.api_server.serve") as serve:
        sys.argv = asked["launches"][0]["argv"]
        run()  # Builds the parser, which can be done only once.
        return "", each_launch(asked, check)


def sglang(asked):
    import transformers  # noqa: F401  It must find torchvision missing before that is stubbed.

    sys.meta_path.append(StubKernels("torchvision", "sgl_kernel", "flashinfer"))
    from sglang.srt.entrypoints.openai import protocol
    from sglang.srt.server_args import ServerArgs

    models = "CompletionRequest", "ChatCompletionRequest", "EmbeddingRequest", "V1RerankReqInput"
    accept(asked["requests"], {route: getattr(protocol, name) for route, name in zip(ROUTES, models, strict=True)})
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)

    def check(argv, card):
        arguments = ServerArgs.from_cli_args(parser.parse_args([*argv[2:], "--device", "cuda"]))
        with as_if_on(card):
            arguments.resolve_once()
            arguments.check_server_args()
        return vars(parser.parse_args(argv[2:]))

    return parser.format_help(), each_launch(asked, check)


def as_if_on(card):
    """Tells SGLang what it would have found out from the GPU."""
    from sglang.srt.runtime_context import override_platform

    major, minor = divmod(sm := round(10 * card["capability"]), 10)
    hopper = dict.fromkeys(("is_sm90", "is_hopper_with_cuda_12_3"), major == 9)
    blackwell = dict.fromkeys(("is_sm100", "is_sm100_or_sm110", "is_blackwell"), major == 10)
    facts = {"is_cuda": True, "has_flashinfer": True, "device_sm": sm, "device_capability": (major, minor)}
    stack, capacity = contextlib.ExitStack(), "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity"
    stack.enter_context(override_platform(**facts, **hopper, **blackwell))
    stack.enter_context(mock.patch(capacity, return_value=1024 * card["memory_gib"]))
    return stack


class StubKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An engine imports these packages on the way to its checks, and they have no build for this torch."""

    def __init__(self, *packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        stubbed = name.partition(".")[0] in self.packages
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if stubbed else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def without_a_gpu():
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch("lmdeploy.cli.serve.get_max_batch_size", return_value=128))
    stack.enter_context(mock.patch("lmdeploy.archs.autoget_backend", return_value="turbomind"))
    return stack


class Core:
    """Emits two tokens every 10 ms, and finds every token equally likely."""

    def __init__(self, backend_config, **_):
        self.engine_config = backend_config

    def create_instance(self):
        return self

    async def get_health_status(self):
        return {"alive": True, "message": "", "schedule_metrics": None}

    def get_schedule_metrics(self):
        from lmdeploy.messages import ScheduleMetrics

        return ScheduleMetrics()

    async def async_stream_infer(self, session_id, input_ids, gen_config, **_):
        from lmdeploy.messages import EngineOutput, ResponseType

        left = gen_config.max_new_tokens
        while left > 0:
            await asyncio.sleep(0.01)
            ids, left = [1000, 2000][:left], left - 2
            status = ResponseType.SUCCESS if left > 0 else ResponseType.FINISH
            yield EngineOutput(status, ids, ce_loss=2.0 * (len(input_ids) - 1))

    async def async_cancel(self, session_id):
        pass

    async def async_end(self, session_id):
        pass

    def close(self):
        pass


def plain(value):
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else str(value)


if __name__ == "__main__":
    if sys.argv[1] in ("serve", "--version"):
        from lmdeploy.cli import run

        with (
            without_a_gpu(),
            mock.patch.multiple("lmdeploy.serve.core.async_engine.AsyncEngine", _build_turbomind=Core),
        ):
            run()
    else:
        help_text, results = globals()[sys.argv[1]](json.load(sys.stdin))
        print("\n" + json.dumps({"help": help_text, "results": results}, default=plain))
