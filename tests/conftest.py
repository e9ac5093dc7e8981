"""Devices for tests, and a cache that is not the user's."""

import functools
import os
import shutil
import tempfile
from collections import Counter
from dataclasses import replace

import pytest

from clinfer.device import cache
from clinfer.device.describe import capabilities_of
from clinfer.device.discovery import devices, select_device
from clinfer.device.records import RECORDS
from clinfer.engine.session import InferenceSession

# In CI any other skip is a failure, since it means that something was not installed.
SKIPS_ALLOWED_IN_CI = {
    "needs an NVIDIA GPU": "CI has no GPU",
    "needs a Hopper GPU": "CI has no GPU",
    "`make test-ray` runs it, in a network of its own": "CI runs that too",
    "needs x86-64": "CI may run on Arm",
    "needs F16C": "CI may run on Arm",
    "needs CLINFER_CASES": "recorded cases are the user's own files",
    "/proc/stat counts nothing here": "some sandboxes hide the machine's load",
}


def pytest_configure(config):
    # Before collection, and in the environment, so that child processes share it.
    folder = os.environ.get("CLINFER_TEST_CACHE")
    if not folder:
        folder = os.environ["CLINFER_TEST_CACHE"] = tempfile.mkdtemp(prefix="clinfer-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["CLINFER_CACHE_DIR"] = folder
    os.environ["XDG_STATE_HOME"] = os.path.join(folder, "state")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["CLINFER_PROBE_TIMEOUT"] = "120"  # on a busy machine, a sound driver must not seem to hang


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A CPU builds the GPU's kernels slowly, so the quick run takes only some of each test's cases."""
    cases = Counter()
    for item in items:
        if "portable" in item.name.partition("[")[2] and not item.get_closest_marker("slow"):
            if cases[item.function] % (8 if "portable-open-fp16" in item.name else 3):
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("nvidia") and _nvidia() is None:
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_wrongly_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_wrongly_skipped((yield))


def _failed_if_wrongly_skipped(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in SKIPS_ALLOWED_IN_CI:
            report.outcome = "failed"
            report.longrepr = f"Skipped for a reason that is not in SKIPS_ALLOWED_IN_CI: {reason}"
    return report


@pytest.fixture(autouse=True)
def _no_kernel_is_refused(request, caplog):
    """A session steps round a kernel that doesn't build, which would hide a fault of ours."""
    yield
    records = [*caplog.get_records("setup"), *caplog.get_records("call")]
    refusals = [record.getMessage() for record in records if record.name == "clinfer.engine"]
    assert bool(refusals) == bool(request.node.get_closest_marker("refuses_kernels")), refusals


@pytest.fixture(scope="session", autouse=True)
def _fastest_kernels_only():
    """They are what most runs use, and builds in the background would outlast their test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InferenceSession, "_answers_early", False)
        yield


@functools.cache
def _working():
    return devices()


def _first(wanted):
    return next(filter(wanted, _working()), None)


def _nvidia():
    return _first(lambda device: device.listing.compute_capability)


@pytest.fixture(scope="session")
def cpu_device():
    """The best CPU runtime."""
    return select_device("cpu")


@pytest.fixture(scope="session")
def gpu_family_device(cpu_device):
    """The CPU runtime under a desktop GPU's record, or under the one that CLINFER_TEST_RECORD names."""
    return cpu_device.restricted(RECORDS[os.environ.get("CLINFER_TEST_RECORD", "generic-gpu")])


@pytest.fixture(scope="session")
def chaining_cpu(gpu_family_device):
    """Intel's runtime starts each thread's work-groups in order, so it can run a chain without PTX."""
    if not gpu_family_device.platform.startswith("Intel"):
        pytest.skip("PoCL miscompiles barriers in branches")
    record = replace(gpu_family_device.capabilities, chains=True, compute_units=32, local_memory=64 << 10)
    return replace(gpu_family_device, capabilities=record)


@pytest.fixture(params=["chaining_cpu", pytest.param("nvidia_device", marks=pytest.mark.nvidia)])
def chaining_device(request):
    device = request.getfixturevalue(request.param)
    assert device.capabilities.chains
    return device


@pytest.fixture(scope="session")
def pocl_device():
    found = _first(lambda device: device.platform == "Portable Computing Language" and device.kind == "cpu")
    return found or pytest.skip("needs PoCL")


@pytest.fixture(scope="session")
def nvidia_device():
    return _nvidia() or pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def portable_device(request):
    """The portable GPU family: on a real GPU if there is one, with nothing that only its vendor has."""
    gpu = _first(lambda device: device.kind == "gpu")
    if gpu is None:
        return request.getfixturevalue("gpu_family_device")
    portable = replace(gpu.capabilities, ptx=False, tensor_cores=False, warpgroup_mma=False, chains=False)
    return gpu.restricted(replace(portable, local_memory=capabilities_of(gpu.listing, {}).local_memory))


@pytest.fixture(scope="session", params=["cpu", "portable", pytest.param("nvidia", marks=pytest.mark.nvidia)])
def device(request):
    """Each kernel family in turn."""
    return request.getfixturevalue(f"{request.param}_device")


@pytest.fixture
def uncached_plans(monkeypatch):
    """A faulty plan must not outlive its test."""
    read, write = cache.read, cache.write
    monkeypatch.setattr(cache, "read", lambda kind, *rest: None if kind == "plans" else read(kind, *rest))
    monkeypatch.setattr(cache, "write", lambda kind, *rest: None if kind == "plans" else write(kind, *rest))


@pytest.fixture
def own_cache(cpu_device, tmp_path, monkeypatch):
    """For tests that store tuning or self-test results, which would steer other tests' kernels."""
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path / "cache"))
