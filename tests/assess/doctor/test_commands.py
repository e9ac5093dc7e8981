"""`clinfer doctor`, `devices` and `cache` as a user runs them, with drivers that are really broken."""

import json
import subprocess
import sys

import pytest

from tests.device.rig import compile_driver, environment


def clinfer(*arguments, **variables):
    command = [sys.executable, "-m", "clinfer", *arguments]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=600)
    assert "Traceback" not in done.stderr
    return done


def doctor(**variables):
    done = clinfer("doctor", "--json", "--no-measure", **variables)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["devices"] else 1)
    return report["devices"], {finding["code"]: finding for finding in report["findings"]}


def test_a_working_device_is_measured_and_printed(cpu_device):
    done = clinfer("doctor", "--device", "cpu", CLINFER_DRIVERS=cpu_device.library, COLUMNS=200)
    assert done.returncode == 0
    assert "fp32, GFLOP/s" in done.stdout
    assert f"The best device is {cpu_device.name}" in done.stdout


def test_each_broken_driver_is_a_finding_and_the_sound_one_still_works(cpu_device, tmp_path):
    needed = compile_driver(tmp_path / "libneeded.so")
    libraries = {
        "driver-crash": compile_driver(tmp_path / "libaborts.so", "ABORT_LISTING"),
        "library-missing": str(tmp_path / "libgone.so"),
        "library-broken": "libm.so.6",
        "dependency-missing": compile_driver(
            tmp_path / "libneedy.so", "JEALOUS", "-Wl,--no-as-needed", needed
        ),
    }
    (tmp_path / "libneeded.so").unlink()
    for name, library in {**libraries, "sound": cpu_device.library, "icd-unreadable": ""}.items():
        (tmp_path / f"{name}.icd").write_text(library)
    devices, findings = doctor(OCL_ICD_VENDORS=tmp_path)
    assert cpu_device.name in [device["name"] for device in devices]
    for code in [*libraries, "icd-unreadable"]:
        assert f"{code}.icd" in findings[code]["summary"]
    assert "libneeded.so" in findings["dependency-missing"]["fix"][0]


def test_a_driver_that_hangs_is_a_finding(tmp_path):
    """Alone, since a limit this short could make a sound driver seem to hang too."""
    library = compile_driver(tmp_path / "libhangs.so", "HANG_LISTING")
    _, findings = doctor(CLINFER_DRIVERS=library, CLINFER_PROBE_TIMEOUT=1)
    assert library in findings["driver-hang"]["summary"]


def test_settings_that_would_stop_or_slow_every_model_are_findings(cpu_device, tmp_path):
    (tmp_path / "file").touch()
    sound = {"CLINFER_DRIVERS": cpu_device.library, "CLINFER_DEVICE": "cpu"}
    mistaken = {**sound, "CLINFER_DEVICE": "absent", "CLINFER_CACHE_DIR": tmp_path / "file" / "cache"}
    assert doctor(**mistaken)[1].keys() - doctor(**sound)[1].keys() == {
        "chosen-device-missing",
        "cache-unwritable",
    }


def test_drivers_that_abort_only_together_are_named_and_wrong_answers_do_not_count(tmp_path):
    faults = {"libfirst.so": "JEALOUS", "libinnocent.so": "WRONG_ANSWER", "libsecond.so": "JEALOUS"}
    libraries = [compile_driver(tmp_path / name, fault) for name, fault in faults.items()]
    devices, findings = doctor(CLINFER_DRIVERS=":".join(libraries))
    assert devices == []
    assert findings["drivers-conflict"]["summary"].startswith(f"{libraries[0]} and {libraries[2]} each")
    assert "wrong answer" in findings["device-broken"]["summary"]


def test_an_empty_vendors_folder_is_named(tmp_path):
    devices, findings = doctor(OCL_ICD_VENDORS=tmp_path)
    assert findings["empty-vendors-folder"]["fix"] == ["unset OCL_ICD_VENDORS"]
    assert ("no-driver" in findings) == (not devices)


def test_a_pocl_that_lists_but_cannot_build(pocl_device):
    devices, findings = doctor(CLINFER_DRIVERS=pocl_device.library, POCL_EXTRA_BUILD_FLAGS="-Dfloat=missing")
    assert devices == []
    assert {"pocl-cannot-build", "no-device"} <= findings.keys()


def test_devices_lists_what_works_and_fails_when_nothing_does(cpu_device):
    listed = json.loads(clinfer("devices", "--json").stdout)["devices"]
    assert (cpu_device.name, "cpu") in [(device["name"], device["kind"]) for device in listed]
    assert cpu_device.platform in clinfer("devices").stdout
    done = clinfer("devices", "--json", CLINFER_DRIVERS="/nowhere/libgone.so")
    assert (done.returncode, json.loads(done.stdout)) == (1, {"devices": []})
    assert "pocl-opencl-icd" in done.stderr


@pytest.mark.parametrize(("flags", "left"), [((), ["tuning"]), (("--tuning",), [])])
def test_cache_shows_and_clears(tmp_path, monkeypatch, flags, left):
    from clinfer.device import cache

    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path))
    for kind in ("programs", "tuning"):
        cache.write(kind, "key", [bytes(1 << 20)])
    assert "2.1 MB of" in clinfer("cache").stdout
    assert list(json.loads(clinfer("cache", "clear", "--json", *flags).stdout)["kinds"]) == left
