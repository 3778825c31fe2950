import pytest
import yaml

from autotune import StudySpec
from autotune.errors import InputError
from autotune.spec.deployed.read import read_deployed
from tests.export.test_apply import TODAY
from tests.kube.formats.files import STACK, applied, is_winner, read, saved

CHART = {
    "chart/Chart.yaml": "{apiVersion: v2, name: llm, version: 1.0.0}",
    "chart/values.yaml": """\
model: ""
replicaCount: 1
image: {repository: vllm/vllm-openai, tag: v0.33.0}
gpus: 1
engine: {maxNumSeqs: 64, extraArgs: []}
env: {}
""",
    "chart/templates/all.yaml": """\
apiVersion: v1
kind: Secret
metadata: {name: random}
stringData: {key: {{ randAlphaNum 8 }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }}}
spec:
  replicas: {{ .Values.replicaCount }}
  template:
    spec:
      hostIPC: true
      containers:
        - name: engine
          image: {{ .Values.image.repository }}:{{ .Values.image.tag }}
          args:
            - {{ .Values.model }}
            - --tensor-parallel-size={{ .Values.gpus }}
            - --max-num-seqs={{ .Values.engine.maxNumSeqs }}
            {{- range .Values.engine.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- range $name, $value := .Values.env }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
          resources: {limits: {nvidia.com/gpu: {{ .Values.gpus }}}}
""",
}


def test_production_stack_is_read_without_its_chart_and_takes_a_winner(result, tmp_path):
    saved(tmp_path, {"values.yaml": STACK})
    chat, other = (f"{tmp_path}/values.yaml#{name}" for name in ("chat", "other"))
    found, before = read(chat), read(other)
    assert (found.kind, found.model, found.image) == ("helm", "org/model", "vllm/vllm-openai:v0.33.0")
    assert (found.flags, found.gpus, found.replicas) == (TODAY | {"enable-prefix-caching": True}, 2, 4)
    assert before.flags == TODAY | {"enable-prefix-caching": False}
    deployed = read_deployed(chat, {})
    assert deployed.parsed.withheld == ["HF_TOKEN", "VLLM_API_KEY"] and "hunter" not in deployed.model_dump_json()
    after = applied(result, chat, variables={"VLLM_MODE": "1"})
    assert is_winner(after) and after.environment["VLLM_MODE"] == "1" and read(other) == before
    assert "      requestGPU: 4  # a pair\n" in (text := (tmp_path / "values.yaml").read_text())
    assert "        tensorParallelSize: 4\n" in text and text.endswith(STACK[STACK.index("    - name: other") :])


def test_a_first_vllm_config_does_not_turn_prefix_caching_off(result, tmp_path):
    saved(tmp_path, {"values.yaml": STACK[: STACK.index("      vllmConfig")]})
    after = applied(result, tmp_path / "values.yaml")
    assert is_winner(after) and after.flags["enable-prefix-caching"] is True


def test_a_named_key_goes_when_the_winner_does_without_its_flag(result, tmp_path):
    saved(tmp_path, {"values.yaml": STACK})
    after = applied(result, f"{tmp_path}/values.yaml#other", {"tensor-parallel-size": 2})
    assert "max-num-seqs" not in after.flags and "maxNumSeqs" not in (tmp_path / "values.yaml").read_text()


@pytest.mark.real
@pytest.mark.parametrize("key", ["extraArgs", "more"])
def test_any_chart_is_rendered_by_helm_and_only_the_values_change(result, tmp_path, tools, key):
    files = {name: text.replace("extraArgs", key) for name, text in CHART.items()}
    saved(tmp_path, files | {"prod.yaml": "# Chat.\nmodel: org/model\nreplicaCount: 4\ngpus: 2  # a pair\n"})
    values, chart = tmp_path / "prod.yaml", str(tmp_path / "chart")
    with pytest.raises(InputError, match="name their chart with --chart"):
        read(values)
    assert (read(values, chart).flags, read(values, chart).kind) == (TODAY, "helm")
    after = applied(result, values, variables={"VLLM_MODE": "1"}, chart=chart)
    assert is_winner(after) and after.environment == {"VLLM_MODE": "1"}
    assert yaml.safe_load(values.read_text())["engine"]["maxNumSeqs"] == 128 and "# a pair" in values.read_text()
    assert all((tmp_path / name).read_text() == text for name, text in files.items())


@pytest.mark.real
def test_a_chart_with_no_place_for_a_flag_is_left_as_it_is(result, tmp_path, tools):
    fixed = {name: text.replace(".Values.engine.extraArgs", "list") for name, text in CHART.items()}
    fixed["chart/values.yaml"] = CHART["chart/values.yaml"].replace('""', "org/model")
    saved(tmp_path, fixed)
    with pytest.raises(InputError, match="No edit of this file would set --kv-cache-dtype fp8"):
        applied(result, tmp_path / "chart")
    assert (tmp_path / "chart/values.yaml").read_text() == fixed["chart/values.yaml"]


def test_a_missing_helm_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="takes helm to render"):
        read("model: a/b", "some/chart")


@pytest.mark.real
def test_a_study_file_names_the_chart_beside_it(tmp_path, tools):
    saved(tmp_path, CHART | {"prod.yaml": "model: org/model", "study.yaml": "{baseline: prod.yaml, chart: chart}"})
    spec = StudySpec.from_file(tmp_path / "study.yaml")
    assert (spec.model, spec.stored()["deployed"]["chart"]) == ("org/model", str(tmp_path / "chart"))
