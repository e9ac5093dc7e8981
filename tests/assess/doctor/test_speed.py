from dataclasses import asdict, replace

import pytest

from clinfer.assess.doctor import Ceilings, ceilings_of, speed
from clinfer.device.discovery import make_device
from clinfer.device.drivers import Driver
from clinfer.device.probe.survey import Tried
from tests.device.rig import listing

SOUND = Ceilings(60_000, 110_000, 600_000, 2_700, 8, 8, 38, 38, 8, 15, 55)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path))
    found = listing("NVIDIA H100", compute_units=132, clock_mhz=1980, compute_capability=90)
    return make_device(Driver("libnvidia-opencl.so.1", ""), found, Tried(None))


def codes(device, ceilings):
    return [finding.code for finding in speed.check_speed(device, ceilings)]


def test_units_and_clock_imply_the_data_sheets_figure(gpu):
    assert speed.implied_gflops(gpu) == pytest.approx(67_000, rel=0.01)


def test_a_device_far_under_that_works_but_is_slow(gpu):
    assert codes(gpu, SOUND) == []
    assert codes(gpu, replace(SOUND, fp32_gflops=6_000)) == ["slow"]


def test_a_loss_after_a_driver_change_is_flagged_until_it_is_mended(gpu):
    updated, halved = replace(gpu, driver="2.0"), replace(SOUND, memory_gbps=1_300)
    speed.remember(gpu, SOUND)
    speed.remember(updated, halved)
    assert codes(updated, halved) == ["slower-than-before"]
    assert codes(updated, SOUND) == []
    assert codes(gpu, SOUND) == []


def test_ceilings_are_measured_once_and_belong_to_the_hardware(cpu_device, gpu_family_device, monkeypatch):
    measured = ceilings_of(gpu_family_device, fresh=True)
    absent = {name for name, value in asdict(measured).items() if value is None}
    assert absent == {"tensor_gflops"} | (set() if cpu_device.capabilities.has_half else {"fp16_gflops"})
    # Four pipelines at 6 GHz: more would mean that the compiler had removed the work.
    limits = cpu_device.capabilities
    assert 0 < measured.fp32_gflops < limits.compute_units * limits.vector_width * 2 * 4 * 6
    monkeypatch.setattr(speed, "run_probes", None)
    assert ceilings_of(cpu_device) == measured


@pytest.mark.nvidia
def test_a_gpu_is_not_measured_above_what_its_units_allow(nvidia_device):
    measured = ceilings_of(nvidia_device, fresh=True)
    assert 0 < measured.fp32_gflops < 1.25 * speed.implied_gflops(nvidia_device)
    assert (measured.tensor_gflops is not None) == nvidia_device.capabilities.tensor_cores
