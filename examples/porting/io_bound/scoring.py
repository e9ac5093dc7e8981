"""What both versions share. The store stands in for a remote one: it answers on loopback, after 20 ms."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import numpy

USERS = range(160)
WEIGHTS = numpy.random.default_rng(0).standard_normal((256, 256)) / 16


@contextlib.contextmanager
def feature_store():
    # Started isolated (-I), so that the profiler leaves it out, as it would another machine.
    command = [sys.executable, "-I", Path(__file__).with_name("store.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as store:
        try:
            yield "127.0.0.1", int(store.stdout.readline())
        finally:
            store.terminate()


def fetch_features(address, user):
    with socket.create_connection(address) as connection, connection.makefile("rb") as answer:
        connection.sendall(b"%d\n" % user)
        return numpy.frombuffer(answer.read(), numpy.uint8) / 255


def score(features):
    return float(numpy.tanh(WEIGHTS @ numpy.tanh(WEIGHTS @ features)).mean())
