from autotune.bench.ray.cluster import Cluster
from autotune.spec.study import StudySpec
from autotune.study.prepare import Begun, prepare
from autotune.study.request import Request
from tests.sizing.test_hardware import declare  # noqa: F401


def sources(lab, **settings):
    spec = StudySpec(model=str(lab.model), engine_path=[str(lab.bin / "vllm")], dir=lab.path, **settings)
    return spec, prepare(Request.of(spec), Cluster(None), Begun()).sources


def test_prefetching_is_opted_into_and_is_the_same_study(lab, declare, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AUTOTUNE_HOME", lab.environment["AUTOTUNE_HOME"])
    (plain, (cold,)), (asked, (warm,)) = sources(lab), sources(lab, prefetch=True)
    assert (cold.prefetch, warm.prefetch, plain.folder) == (False, True, asked.folder)
