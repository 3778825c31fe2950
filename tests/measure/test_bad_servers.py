"""Servers that answer badly end in a message."""

import contextlib
import itertools
import socketserver
import threading
import time

import pytest

from autotune.engines import ENGINES
from autotune.errors import AutotuneError, InputError
from autotune.measure.client import connection
from autotune.measure.client.endpoint import Endpoint, discover
from autotune.measure.client.telemetry import scrape
from autotune.spec.client_request import ClientRequest, Texts
from autotune.web import call

TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'


@contextlib.contextmanager
def answering(parts, status=200, pause_s=0):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(2**16)
            with contextlib.suppress(OSError):
                for part in itertools.chain([b"HTTP/1.1 %d X\r\n\r\n" % status], parts):
                    self.request.sendall(part)
                    time.sleep(pause_s)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("part", "status", "prompt", "said"),
    [
        (TOKEN, 200, [1], "did not end"),
        (b": ping\n" * 10**4, 200, [1], "did not end"),
        (b"x" * 10**6, 200, [1], "did not end"),
        (b"x" * 10**6, 200, Texts(("a",)), "did not end"),
        (b"no ", 500, [1], "HTTP 500: no no"),
    ],
    ids=["tokens", "comments", "one line", "vectors", "error"],
)
def test_an_endless_answer_is_cut_off(part, status, prompt, said):
    with answering(itertools.repeat(part), status) as url:
        (sample,) = Endpoint(url, "m").complete([ClientRequest(prompt, 3)])
    assert said in sample.error


@pytest.mark.parametrize(("part", "pause_s"), [(b"x" * 10**6, 0), (b"x", 0.02)], ids=["fast", "slow"])
def test_an_endless_body_is_cut_off(part, pause_s):
    with answering(itertools.repeat(part), pause_s=pause_s) as url:
        assert call(url, timeout_s=0.5) in (
            (0, "its answer did not end in 0.5 s"),
            (0, "its answer is over the limit of 64 MiB"),
        )


def test_deeply_nested_json_is_no_answer():
    deep = b"[" * 10**5 + b"]" * 10**5
    with answering([b'{"data": %s}' % deep]) as url, pytest.raises(AutotuneError, match="lists no model"):
        discover(url)
    with answering([b'data: {"error": %s}\n' % deep]) as url:
        assert "other than JSON" in Endpoint(url, "m").complete([ClientRequest([1], 3)])[0].error


def test_a_metric_that_is_no_number_is_left_out():
    with answering(
        [b"vllm:num_requests_running NaN\nvllm:num_requests_waiting 2\nvllm:prompt_tokens_total +Inf\n"]
    ) as url:
        assert scrape(url, ENGINES["vllm"]) == {"waiting": 2}


@pytest.mark.parametrize("url", ["http://[::1", "http://127.0.0.1:99999", "http://127.0.0.1:x", "http://:80"])
def test_a_broken_address_is_refused(url):
    with pytest.raises(InputError, match="not a server's address"):
        discover(url)


def test_more_users_than_open_files_are_refused_and_more_arrivals_fail_by_name(lab, monkeypatch):
    limited = ["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh"]
    done = lab.autotune("bench", "--url", "http://127.0.0.1:9", "--concurrency", 4096, code=2, prefix=limited)
    assert "ulimit -n" in done.stderr
    monkeypatch.setattr(connection, "most_connections", lambda: 1)
    with answering([TOKEN]) as url:
        assert "ulimit -n" in Endpoint(url, "m").complete([ClientRequest([1], 1)] * 2)[1].error
