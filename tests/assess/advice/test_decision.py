import dataclasses

import numpy
import pytest

from clinfer import ClinferError
from clinfer.assess.advice import Assumptions, Settings, Target, advise, sizing
from clinfer.assess.profile.result import Requests
from clinfer.assess.scan import scan
from tests.assess.advice.evidence import profile_of, record_of, two_models

NVIDIA = Target("cloud", "nvidia", "L4", price_per_hour=1)
AMD = Target("lab", "amd", "MI210", price_per_hour=1)
INTEL = Target("kiosk", "intel", "Iris", price_per_hour=0.1)
COMPUTE = profile_of(numeric=0.9, io=0.1)
PRICED = Settings(latency_now_ms=100, requests_per_second=400, price_per_hour_now=0.2)


def on(*targets, base=None, **changes):
    return dataclasses.replace(base or Settings(), targets=targets, **changes)


def route(advice, name):
    return next(each for each in advice.routes if each.name == name)


@pytest.mark.parametrize(
    ("profile", "settings", "verdict"),
    [
        (profile_of(io=0.8, numeric=0.2), on(NVIDIA, AMD), "fix-io"),
        (profile_of(own_arithmetic=0.8, numeric=0.2), on(NVIDIA), "cython"),
        (profile_of(tiny_calls=0.8, numeric=0.2), on(NVIDIA), "restructure"),
        (profile_of(others_code=0.8, numeric=0.2), on(), "restructure"),
        (profile_of(own_objects=0.34, numeric=0.33, io=0.33), on(NVIDIA), "stay"),
        (profile_of(own_arithmetic=1), on(Target("web", "browser")), "native"),
        (profile_of(own_objects=1), on(latency_now_ms=100, latency_goal_ms=20), "native"),
        (COMPUTE, on(), "offload"),
        (COMPUTE, on(NVIDIA), "cuda"),
        (COMPUTE, on(AMD), "hip"),
        (COMPUTE, on(INTEL), "opencl"),
        (COMPUTE, on(NVIDIA, AMD), "opencl"),
        (COMPUTE, on(NVIDIA, second_vendor_chance=0.8), "opencl"),
        (COMPUTE, on(NVIDIA, dataclasses.replace(AMD, from_month=12)), "opencl"),
        (COMPUTE, on(NVIDIA, dataclasses.replace(AMD, from_month=36)), "cuda"),
        (COMPUTE, on(Target("servers", "cpu")), "stay"),
        (profile_of(gpu=0.9, io=0.1), on(NVIDIA, AMD), "opencl"),
    ],
)
def test_the_rules_without_measurements(profile, settings, verdict):
    advice = advise(profile, settings)
    assert advice.verdict == verdict
    assert advice.flips


@pytest.mark.parametrize(
    ("settings", "opencl", "cuda", "verdict"),
    [
        (on(NVIDIA), 4, 5, "opencl"),
        (on(NVIDIA), 6, 5, "cuda"),
        (on(NVIDIA, base=PRICED), 4, 10, "opencl"),
        (on(NVIDIA, INTEL, base=PRICED), 5.1, 5, "opencl"),
        (on(NVIDIA, INTEL, base=PRICED), 25, 5, "mixed"),
        (on(NVIDIA, INTEL, latency_goal_ms=20), 25, 5, "mixed"),
        (on(NVIDIA, base=PRICED), 95, 90, "stay"),
    ],
)
def test_measurements_overrule_the_usual_route(settings, opencl, cuda, verdict):
    assert (
        advise(COMPUTE, settings, records=[record_of("NVIDIA L4", opencl=opencl, cuda=cuda)]).verdict
        == verdict
    )


def test_a_throughput_is_never_carried_to_another_device():
    other_nvidia = Target("edge box", "nvidia", "Orin")
    advice = advise(
        COMPUTE, on(NVIDIA, other_nvidia, base=PRICED), records=[record_of("NVIDIA L4", opencl=5)]
    )
    measured, unmeasured = route(advice, "opencl").deployments
    assert measured.speedup.value == pytest.approx(100 / 15)
    assert (unmeasured.speedup.value, unmeasured.devices.value, route(advice, "opencl").devices.value) == (
        None,
    ) * 3
    assert unmeasured.measure_with == (
        "clinfer bench net.onnx --against onnxruntime:CUDA --device Orin --output 'edge box.json'"
    )
    assert route(advice, "cuda").deployments[0].speedup.value is None


def test_a_device_name_that_fits_two_devices_is_refused():
    records = [record_of("NVIDIA L4", opencl=5), record_of("NVIDIA L40S", opencl=2)]
    with pytest.raises(ClinferError, match="fits both"):
        advise(COMPUTE, on(dataclasses.replace(NVIDIA, device="NVIDIA")), records=records)


def test_l4_does_not_take_the_measurement_of_an_l40():
    advice = advise(COMPUTE, on(NVIDIA), records=[record_of("NVIDIA L40S", opencl=2)])
    assert route(advice, "opencl").deployments[0].measure_with


def test_records_of_different_models_are_refused():
    with pytest.raises(ClinferError, match="different models"):
        advise(COMPUTE, records=[record_of("a", opencl=1), record_of("b", model="1" * 64, opencl=1)])


@pytest.mark.parametrize("price", [float("nan"), float("inf"), -0.01])
def test_a_price_that_is_no_amount_is_refused(price):
    for settings, key in [
        (Settings(hourly_rate=price), "hourly_rate"),
        (Settings(price_per_hour_now=price), "price_per_hour_now"),
        (on(dataclasses.replace(NVIDIA, price_per_hour=price)), "'cloud': 'price_per_hour"),
        (Settings(assumptions=Assumptions(native_hours=price)), "native_hours"),
    ]:
        with pytest.raises(ClinferError, match=f"{key}' must be from 0"):
            advise(COMPUTE, settings)


def test_a_request_pays_for_every_model_and_for_the_work_around_them():
    advice = advise(two_models(), on(NVIDIA, requests_per_second=10))
    (opencl,) = route(advice, "opencl").deployments
    assert advice.latency_now_ms.value == pytest.approx(5000)
    assert opencl.latency_ms.value == pytest.approx(800 + 5 * 200 + 500)
    assert opencl.devices.value == numpy.ceil(10 * 1.8 / 0.8)


def test_a_device_is_unmeasured_until_every_model_has_run_on_it():
    profile = two_models(read_ms=None)
    (opencl,) = route(advise(profile, on(NVIDIA)), "opencl").deployments
    assert opencl.latency_ms.value is None
    assert "bench read.onnx" in opencl.measure_with and "find.onnx" not in opencl.measure_with
    advice = advise(profile, on(NVIDIA), records=[record_of("NVIDIA L4", "b" * 64, opencl=100, cuda=50)])
    assert route(advice, "opencl").deployments[0].latency_ms.value == pytest.approx(800 + 5 * 100 + 500)
    assert route(advice, "cuda").deployments[0].latency_ms.value is None


def test_a_profile_under_load_tells_how_often_a_request_runs_the_models():
    profile = dataclasses.replace(two_models(), requests=Requests(1, 10_000, 10_000))
    assert route(advise(profile, on(NVIDIA)), "opencl").deployments[0].latency_ms.value == pytest.approx(4600)


@pytest.mark.parametrize(
    ("loaded", "replaced", "opencl_hours", "cuda_hours"),
    [((), [], 40, 40), (("cuda",), [], 40.5, 0), (("cuda", "tensorrt"), ["TensorRT"], 40.5, 0)],
)
def test_only_the_ties_that_the_run_used_cost_hours(tmp_path, loaded, replaced, opencl_hours, cuda_hours):
    (tmp_path / "engines.py").write_text("import tensorrt\nx.cuda()")
    advice = advise(dataclasses.replace(COMPUTE, cuda_libraries=loaded), on(NVIDIA), scan=scan(tmp_path))
    opencl, cuda = route(advice, "opencl"), route(advice, "cuda")
    assert list(opencl.replacement_hours) == replaced
    assert (opencl.port_hours.value, cuda.port_hours.value) == (opencl_hours, cuda_hours)
    assert any("TensorRT, which the profiled run never loaded" in note for note in advice.notes) != bool(
        replaced
    )


def test_devices_come_from_the_measured_curve_where_it_crosses_the_goal():
    record = record_of("L4", curve=[(50, 6), (100, 9), (150, 30)], opencl=5)
    advice = advise(COMPUTE, on(NVIDIA, base=PRICED, latency_goal_ms=20), records=[record])
    devices = route(advice, "opencl").devices
    assert (devices.value, devices.basis) == (4, "measured")


@pytest.mark.parametrize("utilisation", [0.3, 0.6, 0.8])
def test_the_queueing_estimate_agrees_with_a_simulated_queue(utilisation):
    waits = [0.0]
    for gap in numpy.random.default_rng(0).exponential(1 / utilisation, 100_000):
        waits.append(max(0.0, waits[-1] + 1 - gap))
    assert sizing.p95_ms(1, utilisation) == pytest.approx(1 + numpy.percentile(waits, 95), rel=0.15)


def test_the_break_even_month_is_when_savings_have_paid_for_the_hours():
    advice = advise(profile_of(own_arithmetic=1), on(base=PRICED, requests_per_second=16))
    cython = route(advice, "cython")
    assert (route(advice, "stay").devices.value, cython.devices.value) == (2, 1)
    one_off, monthly_saving = (8 + 4 + 2) * 100, 0.2 * 730 - 8 / 12 * 100
    assert cython.break_even_month.value == numpy.ceil(one_off / monthly_saving) == 18


def test_a_goal_already_met_and_a_port_that_never_pays_mean_stay():
    settings = on(base=PRICED, requests_per_second=1, latency_goal_ms=500)
    advice = advise(profile_of(own_arithmetic=1), settings)
    assert advice.verdict == "stay"
    assert {"latency_goal_ms", "latency_now_ms"} <= {flip.assumption for flip in advice.flips}


def test_the_named_assumption_flips_the_verdict_where_it_says():
    flip = advise(COMPUTE, on(NVIDIA)).flips[0]
    assert (flip.assumption, flip.verdict) == ("second_vendor_chance", "opencl")
    assert advise(COMPUTE, on(NVIDIA, second_vendor_chance=flip.flips_at)).verdict == "opencl"
    assert advise(COMPUTE, on(NVIDIA, second_vendor_chance=0.98 * flip.flips_at)).verdict == "cuda"


def test_hard_ties_cost_hours_and_guarded_ones_do_not(tmp_path):
    source = "import tensorrt\nx.cuda()\nif torch.cuda.is_available():\n    init_process_group('nccl')"
    (tmp_path / "main.py").write_text(source)
    (tmp_path / "add.cu").write_text("__global__ void add() {}")
    settings = on(NVIDIA, AMD, assumptions=Assumptions(opencl_tensorrt_hours=70))
    advice = advise(COMPUTE, settings, scan=scan(tmp_path))
    opencl, cuda = route(advice, "opencl"), route(advice, "cuda")
    assert {name: hours.value for name, hours in opencl.replacement_hours.items()} == {"TensorRT": 70}
    assert (opencl.port_hours.value, cuda.port_hours.value) == (40 + 0.5 + 16, 0)
    assert (opencl.targets_served, cuda.targets_served) == (2, 1)
    assert (opencl.rewrite_hours_avoided.value, cuda.rewrite_hours_avoided.value) == (126.5, 0)


def test_an_edited_gain_changes_the_prediction():
    advice = advise(profile_of(io=1), on(assumptions=Assumptions(io_overlap=3)))
    assert route(advice, "fix-io").speedup.value == pytest.approx(3)


def test_a_profile_too_short_to_judge_is_refused():
    with pytest.raises(ClinferError, match="Too short"):
        advise(profile_of(io=0.001))


def test_a_devices_name_matches_however_it_is_spaced():
    settings = Settings(targets=(Target("desk", "intel", " iris\u00a0xe"),), latency_now_ms=100)
    advice = advise(
        profile_of(numeric=1), settings, records=[record_of("Intel  Iris Xe Graphics", opencl=10)]
    )
    assert next(route for route in advice.routes if route.name == "opencl").speedup.value == pytest.approx(10)


def test_the_profiles_cautions_reach_the_advice():
    profile = dataclasses.replace(profile_of(io=1), notes=("9 of 9 requests got HTTP 404.",))
    assert "From the profile: 9 of 9 requests got HTTP 404." in advise(profile).notes
