"""The manual's links lead somewhere, and the commands of the README and the first study work.

A hub id here names a folder, and the engine is the stand-in. real/test_promise.py runs the demo on real vLLM.
"""

import re
import shlex
import shutil
import subprocess

import pytest
from typer.testing import CliRunner
from uv import find_uv_bin

from autotune.cli.main import app
from tests.standin.lab import NVML, ROOT, write_model

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These download gigabytes, so they are not run here. Each names the test or the Makefile that holds it.
INSTALLS = {
    "pip install .": ("tests/test_bounds.py", '"install"'),
    "autotune engine install vllm": ("tests/engines/test_install.py", '"engine", "install", "vllm"'),
    "autotune engine install vllm --community-build": ("Makefile", "autotune engine install vllm --community-build"),
    "make demo": ("Makefile", "\ndemo:"),
    "make test": ("Makefile", "\ntest:"),
}
# Few requests settle a fixed load, and a busy machine cannot make it break a limit.
QUICKLY = "--trials 2 --probe-time 0.2s --output-tokens 4 --objective latency --concurrency 8"
MANIFEST = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  template:
    spec:
      containers:
        - {name: vllm, image: "vllm/vllm-openai:v0.33.0", args: [Qwen/Qwen3-32B]}
"""


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def commands(page):
    lines = re.findall(r"(?m)^    (\S.*)", prose(ROOT / page).replace("\\\n", ""))
    return [line.partition("  #")[0].strip() for line in lines]


@pytest.mark.parametrize(
    "page", [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_pages_that_the_code_names_exist():
    folders = "autotune", "benchmarks", "deploy", "scripts", "search_spaces", "studies"
    files = [file for folder in folders for kind in ("py", "yaml") for file in (ROOT / folder).rglob(f"*.{kind}")]
    for file in [*files, ROOT / "Dockerfile", ROOT / "Makefile"]:
        for page in re.findall(r"\bdocs/[\w-]+\.md", file.read_text()):
            assert (ROOT / page).exists(), file


def test_the_readme_links_every_page():
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name}" not in MANUAL[0].read_text()] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL if page.name != "reference.md") <= 13_000


@pytest.mark.parametrize("page", ["README.md", "docs/first-study.md"])
def test_only_commands_are_indented(page):
    """Sample output goes between fences, or it would be run."""
    assert {line.split()[0] for line in commands(page)} <= {"autotune", "pip", "make", "echo", "cat"}


def is_an_install(line):
    if line in INSTALLS:
        file, text = INSTALLS[line]
        assert text in (ROOT / file).read_text()
    return line in INSTALLS


def follow(lab, line):
    """What the command printed. Only a study needs a process of its own."""
    words = shlex.split(line)
    if is_an_install(line):
        return ""
    if words[0] != "autotune":
        return subprocess.check_output(line, shell=True, cwd=lab.path, text=True)
    if words[1] == "run" and "--dry-run" not in words:
        return lab.autotune(words[1], *QUICKLY.split(), *words[2:]).stdout
    done = CliRunner().invoke(app, words[1:], catch_exceptions=False)
    assert done.exit_code == 0, f"{line}\n{done.output}"
    return done.stdout


@pytest.mark.slow
def test_the_first_study_ends_with_a_changed_script(lab, monkeypatch):
    write_model(lab.path / "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=1, vocab_size=8192)
    shutil.copytree(ROOT / "studies", lab.path / "studies")
    lab.engine("vllm", rules=[{"when": {"dtype": "float32"}, "speed": 3}])
    lab.enter(monkeypatch)
    printed = {line: follow(lab, line) for line in commands("docs/first-study.md")}
    assert "A better configuration was found" in printed["autotune run studies/demo.yaml"]
    assert "Estimates" in next(text for line, text in printed.items() if line.startswith("autotune show demo --slo"))
    written = next(shlex.split(line)[1] for line in printed if line.startswith("echo"))
    assert printed["cat serve.sh"].startswith("vllm serve") and printed["cat serve.sh"].strip() != written


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.verify)])
def test_the_commands_of_the_readme_in_an_installed_copy(lab, source):
    def uv(*arguments):
        subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True, cwd=lab.path)

    if source == "wheel":
        uv("build", "--wheel", "--out-dir", lab.path / "dist", ROOT)
    uv("venv", "--python", lab.command[0], "venv")
    package = next(lab.path.glob("dist/*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    uv("pip", "install", "--python", "venv", "--constraints", ROOT / "requirements/dev.txt", package)
    lab.command, lab.environment["PYTHONPATH"] = [str(lab.path / "venv/bin/autotune")], str(NVML)
    lab.environment.pop("PYTHONDONTWRITEBYTECODE", None)
    lab.gpus(8)
    lab.engine("vllm", rules=[{"when": {"flavour": "fast"}, "speed": 3}])
    write_model(lab.path / "Qwen/Qwen3-32B", num_hidden_layers=1, vocab_size=8192)
    (manifest := lab.path / "deployment.yaml").write_text(MANIFEST)
    (lab.path / "space.yaml").write_text("flavour: [fast]")

    first, second, apply = (line for line in commands("README.md") if not is_an_install(line))
    assert "The baseline's command" in follow(lab, f"{first} --trials 1")
    # The stand-in is on the host, and not in the manifest's image.
    printed = follow(lab, f"{second} --runtime host --space space.yaml")
    study = re.search(r"To deploy: autotune apply (.*)", printed)[1]
    lab.autotune(*shlex.split(apply.replace("STUDY", study))[1:])
    assert "--flavour" in manifest.read_text()
