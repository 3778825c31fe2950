from types import SimpleNamespace

import pytest

from autotune.bench.ray.cluster import Cluster
from autotune.engines import ENGINES
from autotune.engines.space import Overrides, build_space
from autotune.sizing.hub import Source
from autotune.spec.study import StudySpec
from autotune.study.prepare.prepared import Begun, prepare
from autotune.study.prepare.request import Request
from autotune.study.prepare.weights import as_loaded
from tests.engines.sampling import setting
from tests.sizing.test_hardware import declare  # noqa: F401


def sources(lab, **settings):
    spec = StudySpec(model=str(lab.model), engine_path=[str(lab.bin / "vllm")], dir=lab.path, **settings)
    return spec, prepare(Request.of(spec), Cluster(None), Begun()).sources


def test_prefetching_is_opted_into_and_is_the_same_study(lab, declare, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AUTOTUNE_HOME", lab.environment["AUTOTUNE_HOME"])
    (plain, (cold,)), (asked, (warm,)) = sources(lab), sources(lab, prefetch=True)
    assert (cold.prefetch, warm.prefetch, plain.folder) == (False, True, asked.folder)


@pytest.mark.parametrize(
    ("model", "engines", "wishes", "formats"),
    [
        ("org/Mistral-7B", ["vllm"], {}, {"consolidated"}),
        ("org/Mistral-7B", ["vllm"], {"own": {"load-format": "hf"}}, {"model"}),
        ("org/Mistral-7B", ["vllm"], {"own": {}, "pinned": {"load-format": "safetensors"}}, {"consolidated", "model"}),
        ("org/Mistral-7B", ["sglang", "lmdeploy"], {}, {"model"}),
        ("org/Mistral-7B", ["vllm", "lmdeploy"], {}, {"consolidated", "model"}),
        ("org/Mistral-Small-4", ["sglang"], {}, {"consolidated"}),
    ],
)
def test_weights_are_fetched_in_the_formats_that_the_launches_read(model, engines, wishes, formats):
    spaces = {name: build_space(ENGINES[name], setting(ENGINES[name]), 1, Overrides(**wishes)) for name in engines}
    setup = SimpleNamespace(spec=StudySpec(model=model), domain=SimpleNamespace(spaces=spaces))
    assert as_loaded(Source(model), setup).formats == formats
