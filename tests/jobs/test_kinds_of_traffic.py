"""Plans, studies and exports for conversations, images and models that embed or rerank."""

import json

import pytest

from autotune.errors import InputError
from autotune.jobs.plan import plan
from autotune.sizing.task import task_of
from autotune.spec.study import StudySpec
from tests.browser import check_report
from tests.spec.test_metrics import scrape
from tests.standin.lab import write_model

BERT = {"model_type": "bert", "architectures": ["BertModel"], "hidden_size": 384, "intermediate_size": 1536}
BERT |= {"num_hidden_layers": 6, "num_attention_heads": 12, "num_key_value_heads": 12, "max_position_embeddings": 512}
RERANKER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
SEEING = {"vision_config": {"hidden_size": 1024, "num_hidden_layers": 24}}


def planned(folder, config=None, **settings):
    model = write_model(folder, **config or {})
    return plan(StudySpec(**{"model": str(model), "gpus": 2, "gpu_type": "H100"} | settings))


@pytest.mark.parametrize(
    ("architecture", "has_pooling", "task"),
    [
        ("Qwen3ForCausalLM", False, "generate"),
        ("Qwen3ForCausalLM", True, "embed"),
        ("ChatGLMModel", False, "generate"),
        ("InternVLChatModel", False, "generate"),
        ("GPT2LMHeadModel", False, "generate"),
        ("XLMRobertaModel", False, "embed"),
        ("XLMRobertaForSequenceClassification", True, "rerank"),
    ],
)
def test_a_models_task_is_known_by_its_architecture_and_its_modules(architecture, has_pooling, task):
    assert task_of({"architectures": [architecture]}, has_pooling) == task


@pytest.mark.parametrize(("config", "task"), [(BERT, "embed"), (RERANKER, "rerank")])
def test_a_model_that_embeds_or_reranks_is_planned_as_one(tmp_path, config, task):
    made = planned(tmp_path, config)
    assert (made.task, made.workload.startswith("embed:"), made.limits.startswith("e2e_p95=")) == (task, True, True)
    assert not made.space["vllm"].keys() & {"speculative-config", "kv-cache-dtype", "enable-prefix-caching"}
    assert any("flat prior" in note for note in made.notes)
    assert {each.expected_tok_per_s for each in made.candidates} == {None}
    assert "no route" in planned(tmp_path, config, engine="lmdeploy").default.reason
    assert planned(tmp_path, config, engine="sglang").default.flags["is-embedding"]


def test_a_flag_makes_an_embedding_model_and_sentence_transformers_bound_its_context(tmp_path):
    assert planned(tmp_path, set={"runner": "pooling"}).task == "embed"
    (tmp_path / "modules.json").write_text("[]")
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    assert planned(tmp_path).context == 256


@pytest.mark.parametrize(
    ("config", "settings", "said"),
    [
        (BERT, {"slo": "ttft_p95=1s"}, "has no ttft"),
        (BERT, {"workload": "rag"}, "--workload embed"),
        (RERANKER | {"id2label": {"0": "a", "1": "b"}}, {}, "is a classifier"),
        ({}, {"workload": "embed"}, "runner=pooling"),
        ({}, {"workload": "vision"}, "takes none"),
    ],
)
def test_traffic_that_the_model_cannot_serve_is_refused(tmp_path, config, settings, said):
    with pytest.raises(InputError, match=said):
        planned(tmp_path, config, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "offload", "encoder"),
    [
        ("vllm", "kv-offloading-size", "mm-encoder-tp-mode"),
        ("sglang", "hicache-size", "mm-enable-dp-encoder"),
        ("lmdeploy", None, "vision-max-batch-size"),
    ],
)
def test_each_kind_of_traffic_brings_its_own_knobs(tmp_path, engine, offload, encoder):
    chat, agent, vision = (planned(tmp_path, SEEING, engine=engine, workload=w) for w in ("chat", "agent", "vision"))
    added = [made.space[engine].keys() - chat.space[engine].keys() for made in (agent, vision)]
    assert (offload in added[0] if offload else not added[0], encoder in added[1]) == (True, True)
    assert (chat.traffic.images, vision.traffic.images, chat.traffic.span_s) == (0, 1, None)
    assert agent.traffic.shared_share > 0.8


def test_an_estimate_from_metrics_keeps_to_the_baselines_context(tmp_path):
    (tmp_path / "saved").write_text(scrape([250, 480] * 50, [30, 45] * 50))
    made = planned(tmp_path, {}, workload=str(tmp_path / "saved"), context=512)
    assert 900 < made.traffic.requests < 1000


@pytest.mark.slow
def test_an_embedding_study_finds_the_faster_launch_and_rejects_other_vectors(lab):
    write_model(lab.model, **BERT)
    rules = [{"when": {"flavour": "fast"}, "speed": 3}, {"when": {"dtype": "float32"}, "speed": 9, "fault": "damaged"}]
    lab.engine("vllm", ttft_ms=60, rules=rules)
    space = {"flavour": ["fast"], "dtype": ["auto", "float32"]}
    pins = {"max-num-seqs": 16, "max-num-batched-tokens": 2048, "quantization": None}
    study = lab.study(slo=None, output_tokens=None, space=space, set=pins, sampler="grid")
    result = lab.json("run", study)
    assert (result["verdict"], result["winner"]["knobs"]["flavour"]) == ("better", "fast")
    assert {trial["failure"]["cause"] for trial in result["trials"] if trial["failure"]} == {"quality"}
    assert result["limits"].startswith("e2e_p95=")
    assert result["trials"][0]["best"]["load"] >= 8, "it has room for 16"
    shown, exported = (lab.autotune(command, "study").stdout for command in ("show", "export"))
    assert "inputs/s" in shown and "requests/s" in exported
    assert "tokens/s" not in shown + exported
    check_report(lab.path / "runs/study/report.html")


@pytest.mark.slow
def test_conversations_with_think_time_get_more_users_and_stay_on_their_replica(lab):
    lab.gpus(2)
    study = lab.study(workload="agent", think_time="300ms", probe_time="1.5s", trials=1, slo="tpot_p95=8ms")
    best = lab.json("run", study)["trials"][0]["best"]
    assert best["load"] > 2 * best["telemetry"]["running"] > 2
    assert "hash $http_x_session_id consistent" in lab.autotune("export", "study", "--trial", 0).stdout


@pytest.mark.slow
def test_a_nightly_job_keeps_a_rerankers_limit_and_speaks_of_inputs(lab):
    write_model(lab.model, **RERANKER)
    pins = {"max-num-seqs": 2, "max-num-batched-tokens": 2048, "quantization": None, "dtype": "auto"}
    job = json.loads(lab.study(slo=None, output_tokens=None, set=pins, trials=1).read_text())
    (lab.path / "nightly.yaml").write_text(json.dumps({"jobs": [job]}))
    lab.engine("vllm", ttft_ms=60)
    nights = [lab.json("nightly", "nightly.yaml")["jobs"][0]["status"] for _ in range(2)]
    assert nights == ["first_champion", "no_change"]
    assert all("inputs/s" in (lab.path / "nightly" / name).read_text() for name in ("summary.md", "trend.html"))
