"""Profiles with an exact split, and benchmark records with round figures."""

import dataclasses

from clinfer.assess.profile import summary, timeline
from clinfer.assess.profile.launch import Ending
from clinfer.assess.profile.result import DeviceCosts, ModelRun, Offload, Range
from clinfer.assess.profile.spans import Activity, Cause, Frame, Kind, Recording, Span


def profile_of(*, numeric=0.0, io=0.0, gpu=0.0, **causes):
    stack = (Frame("/app/main.py", "handle", 3),)
    seconds = {
        Activity(stack, Kind(kind)): share
        for kind, share in {"numeric": numeric, "io": io, "gpu": gpu}.items()
    }
    seconds |= {
        Activity(stack, Kind.INTERPRETER, cause=Cause(cause)): share for cause, share in causes.items()
    }
    recording = Recording(
        tuple(Span(activity, 10 * share) for activity, share in seconds.items()), "test", 2000
    )
    return summary.summarise(recording, timeline.share_out(recording.spans), (), Ending("finished", 0))


def two_models(read_ms=200.0):
    """Two requests of 5 s: 2.5 s to find text, five reads of 0.4 s, and 0.5 s of other numeric work."""
    models = (
        ModelRun("find", "a" * 64, "CPUExecutionProvider", 2, 2500, 1, clinfer_ms=800, share=0.5),
        ModelRun("read", "b" * 64, "CPUExecutionProvider", 10, 400, 1, clinfer_ms=read_ms, share=0.4),
    )
    offload = Offload(
        device=DeviceCosts("NVIDIA L4", "gpu", 1e-5, 1e9, 1e9),
        basis="measured",
        speedup=Range(2, 2, 2),
        break_even_call_seconds=None,
        break_even_bytes=None,
        explanation="",
    )
    return dataclasses.replace(profile_of(numeric=1), models=models, offload=offload)


def record_of(device, model="0" * 64, curve=(), **service_ms):
    def point(rate, p95):
        times = {name: {"ms": p95} for name in ("p50", "p95", "p99")}
        return {"rate": rate, "throughput": rate, "requests": 100, "errors": 0, **times}

    sides = [
        {
            "name": api,
            "backend": "clinfer",
            "api": api,
            "status": "ok",
            "precision": "fp32",
            "device": {"name": device},
            "service_ms": ms,
            "capacity": 1000 / ms,
            "curve": [point(*pair) for pair in curve],
        }
        for api, ms in service_ms.items()
    ]
    return {
        "format": "clinfer-bench",
        "version": 1,
        "created": "2026-01-01T00:00:00Z",
        "clinfer": "0.1.0",
        "model": {"name": "net", "sha256": model},
        "machine": {},
        "workload": {"kind": "poisson", "seconds": 1, "sha256": "", "real_inputs": True},
        "sides": sides,
        "criteria": [],
    }
