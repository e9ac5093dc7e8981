from dataclasses import replace

import pytest

from clinfer.device import cache
from clinfer.device.records import RECORDS
from clinfer.engine.trial import run


@pytest.fixture
def pose(cpu_device, tmp_path, monkeypatch):
    """Gives the CPU runtime as a newly found GPU that offers these paths. Twins stand in for instructions."""
    read, write = cache.read, cache.write

    def root(kind):  # verdicts are each test's own, and kernels everybody's
        return tmp_path if kind == "trials" else None

    monkeypatch.setattr(cache, "read", lambda kind, key, at=None: read(kind, key, at or root(kind)))
    monkeypatch.setattr(
        cache, "write", lambda kind, key, data, at=None: write(kind, key, data, at or root(kind))
    )
    monkeypatch.setattr(run, "_started", set())

    def posing(**paths):
        device = cpu_device.restricted(replace(RECORDS["generic-gpu"], **{"half_sums": False} | paths))
        return replace(device, kind="gpu", offered=device.capabilities).judged(()).up_to_date()

    return posing
