import contextlib
import shutil
import socket

import pytest

from clinfer.device import host
from clinfer.serving.courier import start_courier

MESSAGES = [b"%d," % number for number in range(200)]


@pytest.fixture
def courier(monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    if start_courier() is None:  # too few cores; one that runs must not be started twice
        start_courier.cache_clear()
        monkeypatch.setattr(host, "usable_cores", lambda: 8)
    return start_courier()


def send(courier, connection, message):
    return courier.send_soon(connection.fileno(), message, len(message))


def test_messages_arrive_in_order_though_the_socket_is_closed_at_once(courier):
    near, far = socket.socketpair()
    far.settimeout(60)
    with near:
        ticket = 0
        for message in MESSAGES:
            if not (taken := send(courier, near, message)):
                courier.await_sent(ticket)
                near.sendall(message)
            ticket = taken or ticket
    with far, far.makefile("rb") as stream:
        assert stream.read() == b"".join(MESSAGES)


def test_a_client_that_never_reads_is_cut_off_and_holds_up_nobody(courier):
    (deaf, its_end), (near, far) = socket.socketpair(), socket.socketpair()
    with deaf, its_end, near, far:
        with contextlib.suppress(BlockingIOError):
            while deaf.send(bytes(4096), socket.MSG_DONTWAIT):
                pass
        assert send(courier, deaf, MESSAGES[0])
        courier.await_sent(send(courier, near, MESSAGES[7]))
        assert far.recv(9, socket.MSG_DONTWAIT) == b"7,"
        assert deaf.recv(1, socket.MSG_DONTWAIT) == b""
