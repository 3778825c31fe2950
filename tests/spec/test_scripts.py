"""The script reader against real bash: what it reads is what bash passes, or it refuses."""

import os
import random
import re
import subprocess
from contextlib import suppress

import pytest

from autotune.errors import InputError
from autotune.spec.deployed.find import find_sites
from autotune.spec.deployed.read import read_deployed
from autotune.spec.deployed.site import Ambient, FileReading
from autotune.spec.deployed.text import Word

# In bash, `vllm` prints what it got, and `chance` succeeds or fails by the next bit of $LUCK.
PRELUDE = """
vllm() { printf '%s\\0' "$@" "$(printenv VLLM_MODE)" >&9; echo >&9; }
chance() { (( (LUCK >>= 1) & 1 )); }
"""
VALUES = ["1", "2", "64", "''", "$A", '"$B"', "${C:-7}", "${A:+8}", "${B-9}", "x$C", "'3 4'", '"${A##*/}"', "a/b", "$1"]
TESTS = ['[ "$A" = 1 ]', '[ -z "$B" ]', "[[ $C != 2 ]]", "[[ ! -n $B ]]", "true", "! test $# -gt 0"]
# In these, V stands for a variable, X for a value, T for a test and S for a statement.
FOLLOWED = [
    *("V=X", "V=X", "V+=X", "export V=X", ': "${V:=5}"', "export VLLM_MODE=X", "L+=(--more X)", "L=(--first X)"),
    *("if T; then S; else S; fi", "if T; then S; elif T; then S; fi", "T && { S; }", "T || { S; }", "{ S; S; }"),
    *("(S)", "{ S; } | true", "{ S; } & wait", "V=X true", "set -e; set +e", "echo $V >/dev/null"),
]
OTHERS = [
    *("((V = 3))", "((V++))", ": $((V += 1))", "let V=4", "read V <<< 5", "printf -v V 6", "V=$(echo 7)", "V[0]=8"),
    *("command read V <<< 5", "shift 2", "if T; then S; exit; fi", "T || { S; exit; }"),
    *("unset V", "shift", "set -- X X", "eval 'S'", 'eval "$(echo V=9)"', "export $(echo V=10)", "declare V=X"),
    *("for V in 1 2; do S; done", "for i in 1 2; do S; T && break; S; done", "for ((A = 0; A < 2; A++)); do :; done"),
    *("while chance; do S; T && continue; S; done", "until ! chance; do S; done", "for i in $(echo 1); do S; done"),
    *("case $V in 1) S ;; 2 | 64) S ;& *) S ;; esac", "T && V=X || V=X", "IFS=/", "V=${V%1}", "V=${#V}", "V=$?"),
    *("f() { S; S; }; f X", "g() { local V=X; S; }; g", "h() { S; T && return; S; }; h", "k() { S; }; V=X k"),
    *("T && m() { S; }; m", "echo >/dev/null${D:+${V:=1}}", "[[ -n $V && -z $V ]] || V=X", "set -a; VLLM_MODE=X"),
]
STARTS = [
    'vllm serve m --a "=$A" --b =$B "${L[@]}"',
    'run() { local n=$1; vllm serve m --a "=$n" --c "=${C:-0}"; }; run "$A"',
    'B=0$C VLLM_MODE=$B vllm serve m --a ="${1:-0}" --c =$C',
]


def generated(rng, statements, tests):
    def filled(template, depth):
        choices = {
            "V": lambda: rng.choice("ABC"),
            "X": lambda: rng.choice(VALUES),
            "T": lambda: rng.choice(tests),
            "S": lambda: filled(rng.choice(statements if depth else FOLLOWED[:4]), max(depth - 1, 0)),
        }
        pieces = re.split(r"\b([VXTS])\b", template)
        return "".join(choices[piece]() if number % 2 else piece for number, piece in enumerate(pieces))

    lines = [filled("S", 2) for _ in range(rng.randint(1, 4))]
    return "\n".join(["A=1 B=2 C=64 L=()", *lines, rng.choice(STARTS)])


def under_bash(script, folder):
    """The starts of the engine, for each of several strokes of luck."""
    (folder / "script.sh").write_text(script)
    runs = (
        f"ulimit -t 5; {PRELUDE} for LUCK in 0 2 4 6 10 26 62; do (set -- 11; . ./script.sh) 9>&1 >/dev/null 2>&1; done"
    )
    done = subprocess.run(["bash", "-c", runs], cwd=folder, env={"PATH": os.defpath}, capture_output=True, timeout=20)
    return {tuple(line.split("\0")[:-1]) for line in done.stdout.decode().splitlines()}


def as_read(folder):
    reading = FileReading("bash script.sh 11", Ambient({}), folder / "caller.sh")
    (site,) = find_sites(reading)
    mode = site.environment.get("VLLM_MODE", Word.plain(""))
    return tuple(word.known("A word") for word in (*site.words[1:], mode))


@pytest.mark.parametrize("seed", range(3))
def test_a_script_within_the_subset_is_read_as_bash_runs_it(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(20):
        script = generated(rng, FOLLOWED, TESTS)
        assert under_bash(script, tmp_path) == {as_read(tmp_path)}, script


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCRIPT_SEEDS", 3))))
def test_any_other_script_is_read_as_bash_runs_it_or_refused(tmp_path, seed):
    rng, read = random.Random(seed), 0
    for _ in range(50):
        script = generated(rng, FOLLOWED + OTHERS, [*TESTS, "chance", "chance", "[ -d /no/such ]"])
        starts = under_bash(script, tmp_path)
        with suppress(InputError):
            assert starts <= {as_read(tmp_path)}, script
            read += bool(starts)
    assert 5 < read < 50


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("n=32\n((n *= 2))", r"\$n depends on `\(\(n \*= 2\)\)`"),
        ("for n in 64 32; do if [ $n -le 64 ]; then break; fi; done", r"\$n depends on `for n in 64 32`"),
        ("n=64\nwait_gpu() { local n=3; }\nwait_gpu", r"\$n depends on `a local variable of wait_gpu`"),
        ("n=8\nls /nonexistent 2>&1 || n=64", r"\$n depends on `ls /nonexistent"),
        ("n=8\nsource /etc/no-such.env", r"/etc/no-such.env, which was not read, may set \$n"),
        ("n=8; export VLLM_ATTENTION_BACKEND=$(pick)", r"variable VLLM_ATTENTION_BACKEND cannot be known"),
        ("n=8; trap 'n=64' DEBUG", r"`trap` may set \$n"),
        ("declare -i n; n=8*8", "does not follow `declare -i`"),
        ("n='*'", "only a shell can work out"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(script, cause):
    with pytest.raises(InputError, match=cause):
        read_deployed(f"{script}\nvllm serve m --max-num-seqs $n", {})


@pytest.mark.parametrize(
    "before",
    [
        "while [[ $# -gt 0 ]]; do case $1 in --batch) n=$2; shift 2 ;; *) exit 1 ;; esac; done",
        'while getopts "b:" option; do n=$OPTARG; done; for each in "$@"; do n=$each; done',
        "set -euo pipefail; IFS=$'\\n\\t'; trap 'kill 0' EXIT; [ -f .env ] && source .env",
        'source ~/.bashrc; eval "$(conda shell.bash hook)"; conda activate llm; module load cuda',
        'command -v vllm >/dev/null || { echo "no vllm"; exit 1; }; [ -n "$HF_TOKEN" ] || exit 1',
        "ready() { local tries=0; until nvidia-smi; do ((tries++)); [ $tries -gt 9 ] && return 1; done; }; ready",
        'shift 2 || true; if [ -z "$HF_TOKEN" ]; then n=0; exit 1; fi',
        "export VLLM_HOST_IP=$(hostname -i) LOG=$(date +%F).log; mkdir -p logs && cd logs",
    ],
)
def test_what_launch_scripts_usually_do_leaves_the_command_certain(tmp_path, before):
    (tmp_path / "serve.sh").write_text(f"n=${{BATCH:-64}}\n{before}\nvllm serve m --max-num-seqs $n")
    assert read_deployed(str(tmp_path / "serve.sh"), {}).parsed.flags == [("--max-num-seqs", ["64"])]


@pytest.mark.parametrize(
    "folder",
    [
        '$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)',
        '$( cd -- "$( dirname -- "${BASH_SOURCE[0]}" )" &> /dev/null && pwd )',
        '$(cd "$(dirname "$0")/../ops"; pwd -P)',
        '$(dirname "$(readlink -f "$0")")',
        "`dirname $(realpath $0)`",
        "${0%/*}",
    ],
)
def test_a_script_finds_its_own_folder(tmp_path, folder):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/engine.sh").write_text('launch() { vllm serve "$1" -tp "$2" 2>&1 | tee log & }\nlaunch "$@"; wait')
    (tmp_path / "ops/start.sh").write_text(f'cd /\nHERE="{folder}"\nbash "$HERE/engine.sh" org/model 2')
    assert read_deployed(str(tmp_path / "ops/start.sh"), {}).command == "vllm serve org/model -tp 2"
