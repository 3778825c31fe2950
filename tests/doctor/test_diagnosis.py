import pytest

from autotune.doctor.case import Case
from autotune.doctor.diagnosis import Diagnosis, describe, speed_findings, worst_first
from autotune.doctor.host import device_finding
from autotune.doctor.launch import start_findings
from autotune.doctor.log import load_findings
from autotune.doctor.speed import repeat_findings
from autotune.engines import ENGINES
from autotune.engines.base import Setting
from autotune.measure.runtime.device import DeviceSpeed
from autotune.records import Finding, Telemetry
from autotune.sizing.cards import card_of_type, cpu_card, guessed_card
from autotune.sizing.hardware import Gpu
from autotune.sizing.model import read_model

VLLM = ENGINES["vllm"]
H100 = card_of_type("H100")
LLAMA = read_model(
    {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    | {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
)


@pytest.mark.parametrize(
    ("speed", "cause", "severity"),
    [
        (900, "above_ceiling", "note"),
        (140, "normal_speed", "note"),
        (40, "far_below_ceiling", "warning"),
        (10, "far_below_ceiling", "error"),
        (0.5, "environment", "error"),
        (0, "far_below_ceiling", "error"),
    ],
)
def test_speed_is_graded_against_the_roofline(speed, cause, severity):
    (finding,) = speed_findings(VLLM, {}, Setting(LLAMA, H100, VLLM.version), speed)
    assert (finding.cause, finding.severity) == (cause, severity)


@pytest.mark.parametrize(("share", "helps"), [(0.15, False), (0.23, True)])
def test_a_shorter_context_is_advised_only_where_the_weights_leave_some_cache(share, helps):
    knobs = {"gpu-memory-utilization": share, "max-model-len": 131072}
    (finding,) = start_findings(Case(VLLM, knobs, Setting(LLAMA, H100, VLLM.version)))
    assert (finding.cause, "--max-model-len" in finding.remedy) == ("kv_too_small", helps)


def test_a_speed_that_the_flags_explain_is_not_blamed_on_the_machine():
    setting = Setting(LLAMA, H100, VLLM.version)
    assert speed_findings(VLLM, {"enforce-eager": True}, setting, 40)[0].severity == "note"
    assert speed_findings(VLLM, {"cpu-offload-gb": 8}, setting, 0.5)[0].cause != "environment"


@pytest.mark.parametrize(
    ("model", "card"), [(LLAMA, cpu_card(64, 2)), (LLAMA, guessed_card("new", 80, 9.0)), (read_model({}), H100)]
)
def test_a_guess_raises_no_alarm(model, card):
    assert speed_findings(VLLM, {}, Setting(model, card, VLLM.version), 0.01) == []


@pytest.mark.parametrize(
    ("ratios", "causes"),
    [([], []), ([1.5], ["noise"]), ([0.14, 1.05], ["noise"]), ([1.3, 1.33, 1.28], ["repeatable"])],
)
def test_repeated_results(ratios, causes):
    assert [finding.cause for finding in repeat_findings(ratios)] == causes


@pytest.mark.parametrize(
    ("telemetry", "causes"),
    [
        (Telemetry(), []),
        (Telemetry(running=40, waiting=0, kv_use=0.5, preemptions=0), []),
        (Telemetry(running=40, waiting=9, kv_use=0.99), ["kv_cache_full"]),
        (Telemetry(preemptions=12), ["kv_cache_full"]),
        (Telemetry(running=8, waiting=30, kv_use=0.1), ["batch_cap"]),
        (Telemetry(running=1, waiting=0), ["too_little_load"]),
        (Telemetry(prefix_hit_tokens=90, prompt_tokens=100), ["prefix_cache_inflates"]),
    ],
)
def test_causes_that_show_in_telemetry(telemetry, causes):
    assert [finding.cause for finding in load_findings(telemetry)] == causes


def test_a_device_is_held_against_its_data_sheet():
    gpu = Gpu(0, "H100", 79, 9.0)
    assert device_finding(gpu, H100, DeviceSpeed(2900, 650)).severity == "note"
    assert device_finding(gpu, H100, DeviceSpeed(2900, 100)).cause == "slow_device"
    assert device_finding(gpu, guessed_card("new", 80, 9.0), DeviceSpeed(1, 1)).severity == "note"


def test_what_was_seen_stands_apart_from_what_is_suspected():
    guess = Finding("mps", "a guess", "try", "warning", "suspected")
    note, fault = Finding("wsl", "a fact\x1b", "none", "note"), Finding("hang", "a line", "look")
    findings = worst_first([note, guess], [fault, Finding("wsl", "again", "none")])
    assert findings == [fault, guess, note]
    seen, suspected = describe(Diagnosis(findings)).split("Suspected:")
    assert "a line" in seen and "a fact\n" in seen and "a guess" in suspected and "a guess" not in seen
