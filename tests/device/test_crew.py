"""A GPU's sources go to compiler processes as they are written. Here a CPU's driver stands in for one."""

from dataclasses import replace

import pytest

from clinfer.device import crew
from clinfer.device.binaries import BuildError
from clinfer.device.compilers import Compilers
from clinfer.device.context import open_context
from clinfer.device.probe.vendor import DriverError
from clinfer.device.sources import Source
from clinfer.device.turns import turn

SOURCES = [Source(f"kernel void fill(global int *out) {{ out[0] = {number}; }}") for number in range(4)]


@pytest.fixture
def context(cpu_device, own_cache, monkeypatch):
    monkeypatch.setattr(crew, "needs_processes", lambda _: True)
    monkeypatch.setattr(crew, "most_processes", lambda _: 2)
    real = open_context(cpu_device)
    return replace(real, listing=replace(real.listing, kind="gpu"))


def built_by_crew(context, sources):
    with crew.Crew(context) as hands:
        return set(hands.finish(sources, lambda *_: None))


def test_only_new_sources_are_built_and_a_refused_one_is_left(context):
    assert built_by_crew(context, SOURCES[:3]) == set()
    assert built_by_crew(context, [*SOURCES, Source("nonsense")]) == set(SOURCES)
    assert built_by_crew(context, SOURCES) == set()


def test_one_program_at_a_time_starts_processes(context):
    with turn("compilers", 1, lambda: True) as is_held:
        assert is_held and built_by_crew(context, SOURCES) == set()


def test_a_source_that_crashes_a_compiler_is_not_tried_here(context, monkeypatch):
    def crashing(_, text, *options):
        if text == SOURCES[2].text:
            raise DriverError("its compiler crashed")

    monkeypatch.setattr(Compilers, "compile", crashing)
    with pytest.raises(BuildError, match="crashed") as raised:
        built_by_crew(context, SOURCES)
    assert raised.value.refused == (SOURCES[2],)
