"""One HTTP request to an engine, outside the load client."""

from concurrent.futures import Future
from threading import Thread
from time import monotonic
from urllib.parse import unquote

MAX_ANSWER_BYTES = 2**26


def call(url: str, api_key: str | None = None, body: bytes | None = None, timeout_s: float = 10) -> tuple[int, str]:
    """The status and text of the answer; or status 0, and why none came. With a body, it is a POST.

    No proxy is used and no redirect is followed, so a key or a login goes only to the server that `url` names.
    """
    # A socket's timeout starts anew with each byte, so the limit on the whole is kept from another thread.
    answer: Future[tuple[int, str]] = Future()
    Thread(target=lambda: answer.set_result(_exchange(url, api_key, body, timeout_s)), daemon=True).start()
    try:
        return answer.result(timeout_s)
    except TimeoutError:
        return 0, f"its answer did not end in {timeout_s:g} s"


def headers(api_key: str | None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key.strip()}"} if api_key else {})


def _exchange(url: str, api_key: str | None, body: bytes | None, timeout_s: float) -> tuple[int, str]:
    import urllib3

    data, until = bytearray(), monotonic() + timeout_s
    try:
        login = urllib3.util.parse_url(url).auth
        sent = urllib3.make_headers(basic_auth=unquote(login), basic_auth_encoding="utf-8") if login else None
        with urllib3.PoolManager(headers=sent or headers(api_key), retries=False, timeout=timeout_s) as pool:
            response = pool.request("GET" if body is None else "POST", url, body, preload_content=False)
            with response:
                while part := response.read1(2**20):
                    data += part
                    if monotonic() > until:
                        return 0, f"its answer did not end in {timeout_s:g} s"
                    if len(data) > MAX_ANSWER_BYTES:
                        return 0, "its answer is over the limit of 64 MiB"
        return response.status, data.decode(errors="replace")
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        # The error's own text may quote the request, and with it a key.
        return 0, getattr(error.__context__, "strerror", None) or type(error.__context__ or error).__name__
