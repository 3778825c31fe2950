import json
import os
import re
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

from autotune.export import FILE_NAMES, export
from tests.export.test_export import ENVIRONMENT, made, odd, records, run, surroundings, tool
from tests.standin.lab import until


def free_ports(count):
    for first in range(21000 + os.getpid() % 5000, 32000, count):
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise AssertionError("No ports are free.")


def opened(port, path="/"):
    def attempt():
        with suppress(OSError):
            return direct.open(f"http://127.0.0.1:{port}{path}", timeout=60)

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return until(attempt)


@contextmanager
def serving(folder, argv, **extra):
    environment = surroundings(folder, SERVE="1", **extra)
    # A test run in the background ignores Ctrl-C, and a shell cannot trap a signal that it inherits as ignored.
    process = subprocess.Popen(
        ["env", "--default-signal=INT", *argv], env=environment, cwd=folder, start_new_session=True
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_spreads_and_streams(port, folder):
    for replica in port + 1, port + 2:
        with opened(replica) as answer:
            assert answer.read() == b"%d\ndone\n" % replica
    with opened(port, "/held") as first, opened(port, "/held") as second:
        assert {int(first.readline()), int(second.readline())} == {port + 1, port + 2}
        (folder / "go").touch()
        assert first.read() == second.read() == b"done\n"


def unit_lines(unit, key):
    """The words of a unit's settings, by the rules of systemd.syntax(7) and systemd.service(5)."""

    def word(text):
        text = text[1:-1] if text.startswith('"') else text
        text = re.sub(r"\\x(..)|\\(.)", lambda match: match[2] or chr(int(match[1], 16)), text).replace("%%", "%")
        return text.replace("$$", "$") if key.startswith("Exec") else text

    lines = re.findall(rf"^{key}=(.*)", unit.replace(" \\\n", " "), re.MULTILINE)
    return [[word(text) for text in re.findall(r'"(?:\\.|[^"\\])*"|\S+', line)] for line in lines]


@pytest.mark.parametrize("shell", ["sh", "bash", pytest.param("zsh", marks=pytest.mark.slow)])
@pytest.mark.parametrize("interactive", [False, True])
def test_a_pasted_export_starts_the_engine_and_leaves_the_shell_alone(tmp_path, shell, interactive):
    result, deployment = odd(tmp_path, on_path=False)
    text = export(result, deployment, "shell")
    run(tmp_path, ["bash", "-n"], text)
    pasted = [*{"bash": ["--norc"], "zsh": ["-f"]}.get(shell, []), "-i"] if interactive else []
    done = run(tmp_path, [tool(shell), *pasted], text + 'echo "alive $ODD_0"\n', PATH=os.environ["PATH"])
    (record,) = records(tmp_path)
    assert record["argv"] == deployment.command[1:] and ENVIRONMENT.items() <= record["env"].items()
    assert record["env"]["PATH"].startswith(f"{tmp_path / 'my bin'}:") and "alive \n" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["sh", "bash", "zsh"])
def test_replicas_serve_behind_nginx_until_ctrl_c(tmp_path, shell):
    result, deployment = odd(tmp_path, replicas=2)
    port = free_ports(3)
    with serving(tmp_path, [tool(shell), "-c", export(result, deployment, "shell", port=port)]) as process:
        assert_spreads_and_streams(port, tmp_path)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        until(lambda: not any(map(is_alive, children)))
    assert [each["env"]["CUDA_VISIBLE_DEVICES"] for each in records(tmp_path)] == ["0,1", "2,3"]
    assert all(each["argv"][:-1] == deployment.command[1:-1] for each in records(tmp_path))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_without_nginx_the_first_replica_takes_the_port(tmp_path):
    text = export(*made(tmp_path, replicas=2), "shell").replace("command -v nginx", "command -v no-nginx")
    assert "nginx is not installed" in run(tmp_path, ["bash", "-c", text]).stderr
    assert [each["argv"][-1] for each in records(tmp_path)] == ["8000", "8001"]


@pytest.mark.slow
def test_nginx_accepts_the_settings(tmp_path):
    settings = json.loads(export(*made(tmp_path, replicas=4), "json", port=free_ports(1)))["nginx_conf"]
    (tmp_path / "nginx.conf").write_text(settings)
    assert "successful" in run(tmp_path, [tool("nginx"), "-t", "-p", str(tmp_path), "-c", "nginx.conf"]).stderr


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_systemd_reads_it(tmp_path, replicas):
    result, deployment = odd(tmp_path, replicas=replicas)
    (file := tmp_path / FILE_NAMES["systemd"]).write_text(export(result, deployment, "systemd"))
    assert run(tmp_path, [tool("systemd-analyze"), "verify", str(file)]).stderr == ""
    dump = run(tmp_path, [tool("systemd-analyze"), "verify", str(file)], SYSTEMD_LOG_LEVEL="debug").stdout
    assert [name for name, value in ENVIRONMENT.items() if f"Environment: {name}={value}\n" not in dump] == []
    # The dump quotes as a shell does, and shows $$, which becomes $ only at the start.
    shown = re.findall(r'"(?:\\.|[^"\\])*"|\S+', re.search("Command Line: (.*)", dump)[1])
    words = [
        re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], word.removeprefix('"').removesuffix('"'))
        for word in shown
    ]
    words = [word.replace("$$", "$") for word in words]
    assert words[words.index("serve") : words.index("--port")] == deployment.command[1:-2]


@pytest.mark.slow
def test_the_commands_of_a_unit_serve_and_end_with_a_replica(tmp_path):
    result, deployment = odd(tmp_path, replicas=2)
    unit = export(result, deployment, "systemd", port=(port := free_ports(3)))
    environment = dict(words[0].split("=", 1) for words in unit_lines(unit, "Environment"))
    with serving(tmp_path, *unit_lines(unit, "ExecStart"), RUNTIME_DIRECTORY=str(tmp_path), **environment) as process:
        run(tmp_path, *unit_lines(unit, "ExecStartPost"), MAINPID=str(process.pid))
        assert_spreads_and_streams(port, tmp_path)
        assert [each["argv"][:-1] for each in records(tmp_path)] == [deployment.command[1:-1]] * 2
        os.kill(int(next(tmp_path.glob("records/*")).stem), signal.SIGKILL)
        assert process.wait(10) != 0
