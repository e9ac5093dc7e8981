from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from clinfer.vision.power.meter import PowerMeter


@dataclass
class Board:
    """A /sys of its own, and a clock."""

    root: object
    now: float = 0.0
    device: object = field(default_factory=lambda: SimpleNamespace(name="A CPU", kind="cpu"))

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (self.root / folder / name).write_text(f"{value}\n")

    def run(self, meter, frames, seconds):
        self.now += seconds
        for _ in range(frames):
            meter.count_frame()


@pytest.fixture
def board(tmp_path, monkeypatch):
    board = Board(tmp_path)
    monkeypatch.setattr("clinfer.device.energy.time", SimpleNamespace(monotonic=lambda: board.now))
    return board


def test_without_sensors_everything_is_not_measured(board):
    meter = PowerMeter(board.device, board.root)
    meter.resume()
    board.run(meter, 10, 2)
    assert str(meter.report()) == "A CPU: energy not measured, clock not measured, governor not measured"


def test_rapl_is_followed_over_its_wrap_and_not_while_paused(board):
    package = "class/powercap/intel-rapl:0"
    board.write(package, name="package-0", energy_uj=99_000_000, max_energy_range_uj=100_000_000)
    board.write("class/powercap/intel-rapl:0:0", name="core", energy_uj=5)
    board.write(
        "devices/system/cpu/cpufreq/policy0", scaling_cur_freq=1_800_000, scaling_governor="powersave"
    )
    meter = PowerMeter(board.device, board.root)
    meter.resume()
    board.write(package, energy_uj=4_000_000)
    board.run(meter, 10, 1)
    meter.pause()
    board.write(package, energy_uj=50_000_000)
    assert str(meter.report()) == "A CPU: energy 0.5 J a frame (RAPL), clock 1800 MHz, governor powersave"


@pytest.mark.parametrize("files", [{"power1_input": 6_000_000}, {"curr1_input": 1200, "in1_input": 5000}])
def test_a_boards_watts_are_added_up_for_its_gpu(board, files):
    board.write("class/hwmon/hwmon0", name="nvme", power1_input=1)
    board.write("class/hwmon/hwmon1", name="ina3221", **files)
    board.write("class/devfreq/fb000000.gpu", cur_freq=800_000_000, governor="simple_ondemand")
    gpu = SimpleNamespace(name="Mali-G610", kind="gpu", capabilities=SimpleNamespace(shares_host_memory=True))
    meter = PowerMeter(gpu, board.root)
    meter.resume()
    board.run(meter, 60, 2)
    report = meter.report()
    assert (report.sensor, report.clock_mhz, report.governor) == ("hwmon ina3221", 800, "simple_ondemand")
    assert report.joules_per_frame == pytest.approx(0.2)
