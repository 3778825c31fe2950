"""What is known of other checkpoints before any launch."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from autotune.errors import InputError
from autotune.jobs.plan import plan
from autotune.sizing.cards import card_of_type
from autotune.sizing.derivatives import Derivatives
from autotune.sizing.hub import Source
from autotune.sizing.model import read_model
from autotune.spec.study import StudySpec
from autotune.study.prepare.checkpoints import read_checkpoints
from autotune.study.prepare.prepared import Begun
from benchmarks.simulation import manifest_of
from tests.measure.test_composer import tokens_in
from tests.standin.lab import CONFIG, write_model
from tests.standin.world import setup_of
from tests.study.test_checkpoints import AWQ, FP8

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
RELATION = "base_model:quantized:org/model"
LISTED = [
    {"id": "a/model-FP8-GGUF", "tags": [RELATION]},
    {"id": "b/model-FP8-dynamic", "tags": [RELATION, "compressed-tensors"]},
    {"id": "c/small", "tags": [RELATION], "config": AWQ},
    {"id": "d/model-NVFP4", "tags": [RELATION]},
    {"id": "e/model-FP8", "tags": [RELATION]},
    {"id": "f/unrelated-GPTQ", "tags": []},
]


def plan_of(tmp_path, config, base=None, **settings):
    model, other = write_model(tmp_path / "model", **base or {}), write_model(tmp_path / "other", **config)
    return plan(StudySpec(model=str(model), checkpoint=str(other), gpu_type="H100", **settings))


def test_a_quantized_checkpoint_has_its_own_size_and_fits_where_the_model_does_not(tmp_path):
    made = plan_of(tmp_path, LLAMA_70B | AWQ, LLAMA_70B, gpus=2)
    assert made.space["vllm"]["checkpoint"] == [None, str(tmp_path / "other")]
    mine = min((each for each in made.candidates if each.knobs["checkpoint"]), key=lambda each: each.gpus_per_replica)
    assert (made.default.fits, mine.fits, mine.replicas) == (False, True, 2)
    first = [each.flags.keys() - {"tensor-parallel-size"} for each in made.candidates if each.tried_first]
    assert {"checkpoint", "max-model-len"} in first, "it is tried as it is"
    assert mine.weights_gib == pytest.approx(37, abs=1)
    assert mine.max_decode_tok_per_s > 3 * made.default.max_decode_tok_per_s


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [(FP8, {"lossless": True}, "--lossless"), ({"max_position_embeddings": 4096}, {}, "its context is 4,096")],
)
def test_one_that_is_left_out_is_named(tmp_path, config, settings, reason):
    made = plan_of(tmp_path, config, **settings)
    assert "checkpoint" not in made.space["vllm"]
    assert [reason in note for note in made.notes if f"{tmp_path}/other is not tried" in note] == [True]


def test_another_shape_or_tokenizer_is_another_model(tmp_path):
    with pytest.raises(InputError, match=r"is another model .* \(layers: 28, not 32\)"):
        plan_of(tmp_path, {"num_hidden_layers": 28})
    tokens_in(write_model(tmp_path / "other"))
    with pytest.raises(InputError, match="its tokenizer gives other tokens"):
        plan(StudySpec(model=str(tmp_path / "model"), checkpoint=[str(tmp_path / "other")], gpu_type="H100"))


def test_it_is_no_flag_to_pin(tmp_path):
    with pytest.raises(InputError, match="with --checkpoint"):
        plan_of(tmp_path, {}, set={"checkpoint": "x"})


def test_a_study_files_checkpoints_count_from_its_folder(tmp_path):
    write_model(tmp_path / "near")
    (tmp_path / "study.yaml").write_text("model: org/model\ncheckpoint: [near, org/far]\n")
    assert StudySpec.from_file(tmp_path / "study.yaml").checkpoint == [str(tmp_path / "near"), "org/far"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Has org/model and org/fp8 as far as their configs, and answers a search as `hub.search` says."""
    state = SimpleNamespace(paths=[], search=lambda: (200, LISTED), released=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.paths.append(path := unquote(self.path))
            commit, status, body = ("f" if "org/fp8" in path else "a") * 40, 404, {}
            if path.startswith("/api/models?"):
                status, body = state.search()
            elif path.startswith("/api/models/org/"):
                status, body = 200, {"id": "org/model", "sha": commit}
            elif path.endswith("/config.json"):
                status, body = 200, CONFIG | (FP8 if "org/fp8" in path else {})
            self.send_response(status)
            headers = {
                "Content-Length": len(data := json.dumps(body).encode()),
                "X-Repo-Commit": commit,
                "ETag": commit,
            }
            for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        state.released.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("card", "named"),
    [
        ("A100", "c/small (AWQ)"),
        ("H100", "b/model-FP8-dynamic (FP8), c/small (AWQ)"),
        ("B200", "b/model-FP8-dynamic (FP8), c/small (AWQ), d/model-NVFP4 (NVFP4)"),
    ],
)
def test_the_hubs_derivatives_that_suit_the_card_are_named_and_not_fetched(hub, card, named):
    made = plan(StudySpec(model="org/model", gpu_type=card))
    assert [f": {named}. " in note for note in made.notes if "The hub lists" in note] == [True]
    assert not any(each["id"] in path for each in LISTED for path in hub.paths)
    assert "checkpoint" not in made.space["vllm"]


@pytest.mark.parametrize("answer", [(500, {}), (200, {"not": "a list"}), (200, [{"id": 7, "tags": 1}]), "silence"])
def test_a_search_that_fails_or_hangs_costs_only_the_note(hub, answer):
    """A plan that waited for the silent hub would get its list in the end, and so have a note."""
    hub.search = lambda: (hub.released.wait(30), (200, LISTED))[1] if answer == "silence" else answer
    assert Derivatives(Source("org/model", "a" * 40)).notes(card_of_type("H100"), []) == []


def test_a_checkpoint_on_the_hub_is_pinned_and_a_resumed_study_keeps_its_commit(hub):
    spec, source = StudySpec(model="org/model", checkpoint="org/fp8"), Source("org/model", "a" * 40)
    (found,), _ = read_checkpoints(spec, source, read_model(CONFIG), 4096, {})
    assert (found.revision, found.model.is_quantized) == ("f" * 40, True)
    earlier = manifest_of(setup_of({}, checkpoints={"org/fp8": FP8}))
    read_checkpoints(spec, source, read_model(CONFIG), 4096, Begun.of(earlier, spec).revisions)
    assert f"/api/models/org/fp8/revision/{'c' * 40}" in hub.paths
