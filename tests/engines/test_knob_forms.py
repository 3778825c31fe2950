"""Knobs that are bundles, environment variables or fields of a JSON flag."""

import json

import pytest

from autotune.engines import ENGINES
from autotune.engines.help import Flag
from autotune.engines.launch import render
from autotune.engines.space import Overrides, build_space
from autotune.errors import InputError
from autotune.records import Installed
from autotune.spec.command import parse_command
from autotune.spec.space import parse_pins, parse_space
from autotune.spec.study import StudySpec
from autotune.study.prepare.request import Request
from tests.engines.sampling import EXPERTS, LATENT, setting

VLLM, SGLANG = ENGINES["vllm"], ENGINES["sglang"]
PAIR = {"pair": {"bundle": True, "values": [{"tp": 2, "Block_Size": 32, "env:Fast": 1}]}}


def space_of(engine=VLLM, added=None, config=None, flags=None, **wishes):
    wishes = Overrides(added=parse_space(added or {}), traffic=frozenset({"real_text"}), **wishes)
    return build_space(engine, setting(engine, **config or {}), 8, wishes, flags)


def launched(engine, pins):
    return render(engine, parse_pins(pins), "m", None, Installed(engine, "1", environment={"KEPT": "1", "Y": "0"}))


def test_a_bundle_is_one_choice_that_sets_ordinary_knobs():
    space = space_of(added=PAIR)
    off, on = space.knobs["pair"].values
    config = space.config({"pair": on, "max-num-seqs": 64})
    assert space.flags_of(config) == {"tensor-parallel-size": 2, "max-num-seqs": 64, "block-size": 32, "env:Fast": "1"}
    assert (space.start["pair"], space.choices(config)["pair"]) == (off, on)
    assert space.config(space.choices(config)) == config
    assert space.flags_of(space.changed(config, {"pair": off})) == {"max-num-seqs": 64}
    moved = space.changed(config, {"tensor-parallel-size": 4})
    assert space.flags_of(moved) == {"tensor-parallel-size": 4, "max-num-seqs": 64}
    assert space.searched["block-size"] == [None, 32]


def test_a_bundle_survives_being_stored():
    spec = StudySpec(model="m", space=PAIR)
    assert StudySpec(**json.loads(json.dumps(spec.stored()))).space == spec.space


def test_the_users_own_speculation_is_one_more_choice_and_can_be_dropped():
    own = {"speculative-algorithm": "EAGLE3", "speculative-draft-model-path": "org/x", "speculative-token-map": "t"}
    space = space_of(SGLANG, config=LATENT, own=own | {"page-size": 16})
    baseline = next(space.first_configs())
    assert space.config({}) == baseline
    assert json.loads(space.start["speculation"]) == own
    assert space.flags_of(space.changed(baseline, {"speculation": None})) == {"page-size": 16}


@pytest.mark.parametrize(
    ("wishes", "sizes"),
    [
        ({"pinned": {"tp-size": 4}}, [4]),
        ({"added": {"tp-size": [1, 2]}}, [2]),
        ({"pinned": {"ep-size": 1}}, []),
        ({"pinned": {"dp-size": 2}}, []),
    ],
)
def test_a_built_in_bundle_never_goes_against_the_user(wishes, sizes):
    searched = space_of(SGLANG, config=EXPERTS, **wishes).searched
    assert searched.get("attn-dp-size", [None])[1:] == sizes


@pytest.mark.parametrize(
    ("pin", "absent"),
    [
        ("speculative-config.method=mtp", "speculative-config"),
        ("spec-tokens=2", "speculative-config"),
        ("max-cudagraph-capture-size=64", VLLM.roles["graph_tokens"]),
        ('compilation-config={"mode":0}', VLLM.roles["graph_tokens"]),
    ],
)
def test_a_built_in_knob_gives_way_to_another_spelling_of_it(pin, absent):
    assert absent in space_of().knobs
    assert absent not in space_of(pinned=parse_pins([pin])).knobs


@pytest.mark.parametrize(
    ("knob", "pinned", "reason"),
    [
        ({"values": [1, 2], "needs": ["experts"]}, {}, "it needs experts"),
        ([1, 2], {"x": 1}, "--set pins it"),
        ({"values": [1, 2], "only_with": {"dtype": "float32"}}, {}, "only with dtype=float32"),
        ({"values": [{"y": 1}], "bundle": True}, {"y": 2}, "goes against --set"),
    ],
)
def test_what_the_user_asked_for_and_is_not_searched_is_named(knob, pinned, reason):
    (note,) = space_of(added={"x": knob}, pinned=pinned).notes
    assert note.startswith("x is not tried on vllm")
    assert reason in note


def test_variables_keep_their_case_and_text_and_leave_the_command():
    launch = launched("vllm", ["env:My_Var=True", "ENV:Y=0.10", "env:Z=null", "max-num-seqs=8"])
    assert launch.environment == {"KEPT": "1", "My_Var": "True", "Y": "0.10"}
    assert launch.flags == {"max-num-seqs": 8}
    assert parse_space({"env:A": [0, True, "x"]})["env:A"].values == ["0", "true", "x"]


def test_a_variable_goes_to_the_engine_that_it_is_for():
    pins = ["env:VLLM_A=1", "env:NCCL_B=1", "sglang:env:C=1"]
    request, where = Request.of(StudySpec(model="m", engine="vllm,sglang", set=pins)), setting(VLLM)
    spaces = request.spaces(where.model, where.card, 1, 4096, {"vllm": "0.35.0", "sglang": "1.0.1"}, {})
    assert [sorted(name for name in space.fixed if "env" in name) for space in spaces] == [
        ["env:NCCL_B", "env:VLLM_A"],
        ["env:C", "env:NCCL_B"],
    ]


def test_dotted_fields_are_flags_for_vllm_and_json_for_the_others():
    pins = {"Some_Config.pass_config.fuse_Norm": False, "some-config.sizes": [1, 2]}
    assert launched("vllm", pins).argv("vllm")[3:7] == [
        *("--some-config.pass_config.fuse_Norm", "false"),
        *("--some-config.sizes", "[1,2]"),
    ]
    fields = {"pass_config": {"fuse_Norm": False}, "sizes": [1, 2]}
    assert json.loads(launched("sglang", pins).flags["some-config"]) == fields
    beside_the_whole = launched("vllm", pins | {"some-config": {"mode": 3, "sizes": [9]}}).flags
    assert {name: json.loads(value) for name, value in beside_the_whole.items()} == {
        "some-config": fields | {"mode": 3}
    }


def test_a_config_file_keeps_the_spelling_of_dotted_fields(tmp_path):
    (file := tmp_path / "config.yaml").write_text("compilation_config.cudagraph_mode: FULL\n")
    own = VLLM.understand(parse_command(f"vllm serve m --config {file} -cc.pass_config.fuse true"))
    assert own.knobs == {"compilation-config.cudagraph_mode": "FULL", "compilation-config.pass_config.fuse": True}


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"env:HF_TOKEN": ["x"]}, "is a secret"),
        ({"vllm:env:PASSWORD": ["x"]}, "is a secret"),
        ({"config.api_key": ["x"]}, "is a secret"),
        ({"b": {"bundle": True, "values": [{"env:MY_API_KEY": "x"}]}}, "is a secret"),
        ({"env:URL": ["redis://me:hunter2@host"]}, "holds a secret"),
        ({"env:1 x": ["x"]}, "names no environment variable"),
        ({"env:CUDA_VISIBLE_DEVICES": ["0"]}, "autotune sets CUDA_VISIBLE_DEVICES"),
        ({"b": {"bundle": True, "values": [3]}}, "each value maps knobs"),
        ({"b": {"bundle": True, "values": [{"max-model-len": 9}]}}, "a requirement"),
        ({"b": {"bundle": True, "values": [{"dtyp": "x"}]}}, "Did you mean dtype"),
        ({"dtype": {"bundle": True, "values": [{"env:A": 1}]}}, "cannot name a bundle"),
        ({"dtype.x": [1]}, "takes no JSON"),
        ({"max_num_seqs": [1], "max-num-seqs": [2]}, "given twice"),
    ],
)
def test_bad_knobs_are_refused(added, message):
    with pytest.raises(InputError, match=message):
        space_of(added=added, flags={"dtype": Flag(False, ["auto"])})
