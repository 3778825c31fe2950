import pytest
import yaml

from autotune.errors import InputError
from tests.export.test_apply import TODAY
from tests.kube.formats.files import HUGGING_FACE, LLM_SERVICE, RUNTIME, SERVICE, applied, is_winner, read, saved

FILES = {
    "one file": {"chat.yaml": f"{RUNTIME}---\n{SERVICE}"},
    "a runtime beside it": {"chat.yaml": SERVICE, "runtime.yaml": RUNTIME},
    "hugging face": {"chat.yaml": HUGGING_FACE},
    "llm": {"chat.yaml": LLM_SERVICE},
    "llm with args": {
        "chat.yaml": LLM_SERVICE.split("        env:")[0] + "        args: [--max-num-seqs, '64']\n"
        "        resources: {limits: {nvidia.com/gpu: 2}}\n"
    },
}


@pytest.mark.parametrize("name", FILES)
def test_a_service_is_read_as_kserve_runs_it_and_takes_a_winner(result, tmp_path, name):
    saved(tmp_path, FILES[name])
    found = read(file := tmp_path / "chat.yaml")
    assert (found.kind, found.model, found.gpus, found.replicas) == ("kserve", "org/model", 2, 4)
    assert found.flags == TODAY | {"served-model-name": "chat"}
    after = applied(result, file, variables={"VLLM_MODE": "1"})
    assert is_winner(after) and after.environment["VLLM_MODE"] == "1" and after.container.shm_bytes >= 2**30
    assert all((RUNTIME in text) == (RUNTIME in (tmp_path / each).read_text()) for each, text in FILES[name].items())
    assert all(document["kind"] for document in yaml.safe_load_all(file.read_text()))


def test_a_flag_that_the_runtime_gives_is_overridden_by_its_default_or_left_to_the_user(result, tmp_path):
    saved(tmp_path, FILES["one file"])
    with pytest.raises(InputError, match="by hand: take out --max-num-seqs"):
        applied(result, tmp_path / "chat.yaml", {"tensor-parallel-size": 2})
    after = applied(result, tmp_path / "chat.yaml", {"tensor-parallel-size": 2}, knobs={"max-num-seqs": 1024})
    assert after.flags["max-num-seqs"] == 1024


def test_the_model_is_where_its_uri_says():
    pinned = SERVICE.replace("org/model", "org/model:abc"), LLM_SERVICE.replace("org/model", "org/model:abc")
    assert [(found.model, found.revision) for found in map(read, pinned)] == [("org/model", "abc")] * 2
    claimed = read(SERVICE.replace("hf://org/model", "pvc://weights/chat"))
    assert claimed.model == "/mnt/models" and "the mount of /mnt/models (persistentVolumeClaim)" in claimed.notes[-1]


def test_adapters_and_offloading_become_flags():
    lora = "org/model, lora: {maxRank: 32, adapters: [{name: sql, uri: hf://org/sql}]}"
    flags = read(LLM_SERVICE.replace("org/model", lora) + "  kvCacheOffloading: {cpu: 1Gi}\n").flags
    assert flags.items() >= {"enable-lora": True, "max-lora-rank": 32, "lora-modules": "sql=org/sql"}.items()
    assert '"cpu_bytes_to_use": 1073741824' in flags["kv-transfer-config"]


def test_replicas_are_left_to_the_autoscaler(result, tmp_path):
    saved(tmp_path, {"chat.yaml": HUGGING_FACE.replace("maxReplicas: 4", "maxReplicas: 9")})
    after = applied(result, tmp_path / "chat.yaml")
    assert (after.gpus, after.replicas) == (4, 4)


LWS = "apiVersion: v1\nkind: LeaderWorkerSet\nmetadata: {name: a}\nspec: {leaderWorkerTemplate: {size: 2}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SERVICE.replace("storageUri", "runtime: ours\n      storageUri"), "kubectl get servingruntime ours"),
        (RUNTIME, "Give the file that has the InferenceService"),
        (SERVICE + "    workerSpec: {}\n", "InferenceService chat spreads one replica over several machines"),
        (HUGGING_FACE.replace("--model_name=chat", "--backend=huggingface"), "runs no vLLM"),
        (SERVICE.replace("vLLM", "sklearn"), "starts no engine"),
        (SERVICE.replace("{name: chat}", "[]"), "does not have the form that kserve expects"),
        (LLM_SERVICE + "  prefill: {replicas: 2}\n", "LLMInferenceService chat splits prefill from decode"),
        (LLM_SERVICE + "  baseRefs: [{name: base}]\n", "LLMInferenceServiceConfig base, which is not here"),
        (LWS, "LeaderWorkerSet a spreads one replica over several machines.*--baseline 'vllm serve"),
        ("applications:\n- import_path: ray.serve.llm:build_openai_app\n", "Ray Serve.*engine_kwargs"),
        ("apiVersion: ray.io/v1\nkind: RayService\n", "Ray Serve"),
        ("modelArtifacts: {uri: hf://a/b}\ndecode: {}\nprefill: {replicas: 2}\n", "llm-d splits prefill"),
        ("resources: {accelerators: H100}\nrun: vllm serve a/b\n", "SkyPilot task"),
        ("servingEngineSpec: {modelSpec: [{name: a, raySpec: {enabled: true}}]}", "several machines"),
        ("servingEngineSpec: {modelSpec: [{name: a}]}", "modelSpec has no repository"),
    ],
)
def test_what_cannot_be_tuned_is_refused_by_name(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
