"""The pods' network: a bridge in a namespace of its own, with no route out. Needs root."""

import ctypes
import itertools
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.kube.plane import GATEWAY
from tests.podman import private_network

_CLONE_NEWNET = 0x40000000


class Network:
    def __init__(self, prefix):
        # The words that run a command as another tenant of this network would.
        self.prefix, self._numbers = prefix, itertools.count(2)
        bridge = "link add pods address 02:00:00:00:00:01 type bridge"  # Or its address changes as pods come and go.
        _ip(prefix, bridge, f"address add {GATEWAY}/24 dev pods", "link set pods up")

    def address(self):
        return f"{GATEWAY.rpartition('.')[0]}.{next(self._numbers)}"

    @contextmanager
    def joined(self, address):
        """The path of a new namespace that has this address."""
        with private_network() as inside:
            wire, path = f"wire{address.rpartition('.')[2]}", _path(inside)
            pid = path.split("/")[2]
            _ip(self.prefix, f"link add {wire} type veth peer name eth0 netns {pid}", f"link set {wire} master pods up")
            _ip(inside, f"address add {address}/24 dev eth0", "link set eth0 up")
            yield path

    def socket(self):
        """One that lives in this network."""

        def make():
            with Path(_path(self.prefix)).open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return socket.socket()

        with ThreadPoolExecutor(1) as thread:  # Only that thread changes its namespace.
            return thread.submit(make).result()


class Forwarder:
    """Passes connections on to a port on loopback."""

    def __init__(self, listener, address, port):
        self._listener, self._open = listener, []
        listener.bind(address)
        listener.listen()
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def cut(self):
        while self._open:
            with suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self._open += ends
                for pair in ends, ends[::-1]:
                    threading.Thread(target=_pump, args=pair, daemon=True).start()


def _pump(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _path(prefix):
    return prefix[1].removeprefix("--net=")


def _ip(prefix, *commands):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
