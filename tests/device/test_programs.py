import signal
import sys
import warnings
from dataclasses import replace

import pytest

from clinfer import ClinferError, host
from clinfer.child import Child
from clinfer.device import binaries, cache, compilers, programs
from clinfer.device.binaries import import_binaries
from clinfer.device.context import open_context
from clinfer.device.programs import build_programs, export_binaries
from clinfer.device.quirks import Quirk
from clinfer.device.sources import Source, in_batches, joined
from tests.device.rig import adding, compile_driver, output_of, result_of, run_python, start_python


@pytest.fixture
def folder(cpu_device, tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(binaries, "_imported", {})
    return tmp_path


@pytest.fixture
def context(cpu_device, folder):
    return open_context(cpu_device)


def results(context, *numbers):
    built, compiled = build_programs(context, [adding(number) for number in numbers])
    return [result_of(context, program) for program in built], compiled


def test_each_source_is_compiled_once_and_then_loaded(device, folder):
    context = open_context(device)
    assert results(context, 1, 2, 1) == ([2, 3, 2], 2)
    assert results(context, 3, 2) == ([4, 3], 1)
    assert results(context) == ([], 0)


def test_the_language_reaches_the_compiler_its_children_and_the_cache(context):
    version = adding("__OPENCL_C_VERSION__")
    later = replace(context, language="CL3.0")
    built = [build_programs(each, [version])[0][0] for each in (context, later)]
    assert [result_of(context, program) for program in built] == [121, 301]
    with compilers.Compilers(context.library, context.listing) as apart:
        assert result_of(context, programs._compile_apart(later, apart, (version,))[version]) == 301


def test_many_sources_are_shared_among_processes_that_then_end(context, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    monkeypatch.setattr(binaries, "compile_here", lambda *arguments: pytest.fail("built in this process"))
    started = []

    def start(*arguments, **options):
        started.append(Child(*arguments, **options))
        return started[-1]

    monkeypatch.setattr("clinfer.child.Child", start)
    assert results(context, *range(8)) == ([*range(1, 9)], 8)
    assert [process.status is not None for process in started] == [True, True]
    assert results(context, *range(8)) == ([*range(1, 9)], 0)


def test_a_gpu_gets_no_processes_but_those_that_the_caller_keeps(context, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    monkeypatch.setattr(programs, "quirks_of", lambda listing: [Quirk("", "", builds_in="processes")])
    monkeypatch.setattr("clinfer.child.Child", lambda *_, **__: pytest.fail("started a process"))
    gpu = replace(context, listing=replace(context.listing, kind="gpu", memory_bytes=80 << 30))
    assert results(gpu, *range(8)) == ([*range(1, 9)], 8)


def test_a_failed_build_among_many_carries_its_log(context):
    with pytest.raises(ClinferError, match="no_such_name"):
        results(context, *range(7), "no_such_name")


def test_builds_go_on_here_when_no_process_can_be_started(context, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    assert results(context, *range(8)) == ([*range(1, 9)], 8)


def test_a_compiler_that_crashes_in_its_process_is_an_error(context, folder, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    crashing = replace(context, library=compile_driver(folder / "libcrashes.so", "ABORT_BUILD"))
    with pytest.raises(ClinferError, match="compiler crashed"):
        results(crashing, *range(8))


def test_a_kept_compiler_that_is_killed_is_replaced(context, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    built_here, compile_here = [], binaries.compile_here
    monkeypatch.setattr(binaries, "compile_here", lambda *both: built_here.append(1) or compile_here(*both))
    with compilers.Compilers(context.library, context.listing) as kept:
        build_programs(context, [adding(number) for number in range(8)], compilers=kept)
        kept._idle[-1].kill()
        assert build_programs(context, [adding(number) for number in range(8, 24)], compilers=kept)[1] == 16
    assert len(built_here) == 1


def joinable(number):
    """All have a function and a macro of the same name."""
    return Source(
        f"#define STEP {number}\nint step_from(int value) {{ return value + STEP; }}\n"
        "__kernel __attribute__((reqd_work_group_size(1, 1, 1)))\n"
        "void test(__global int* values) { *values = step_from(*values); }\n"
    )


@pytest.mark.parametrize("runtime", ["cpu_device", "pocl_device"])
def test_sources_share_a_program_and_are_found_in_it_one_by_one(request, runtime, folder):
    context = open_context(request.getfixturevalue(runtime))
    built, _ = build_programs(context, [joinable(number) for number in (1, 20, 300)])
    assert len({program.handle.int_ptr for program in built}) == 1
    again, compiled = build_programs(context, [joinable(300), joinable(1)])
    assert ([result_of(context, program) for program in (*built, *again)], compiled) == (
        [2, 21, 301, 301, 2],
        0,
    )


def test_a_source_whose_shared_program_was_evicted_is_compiled_once_more(context, folder):
    build_programs(context, [joinable(1), joinable(2)])
    max(folder.glob("programs/*"), key=lambda path: path.stat().st_size).unlink()
    assert [build_programs(context, [joinable(2)])[1] for _ in range(2)] == [1, 0]


def test_a_refusal_names_only_the_source_at_fault(context):
    with pytest.raises(ClinferError, match="no_such_name") as caught:
        build_programs(context, [joinable(1), joinable("no_such_name"), joinable(2)])
    assert caught.value.refused == (joinable("no_such_name"),)
    assert build_programs(context, [joinable(1), joinable(2)])[1] == 0


def test_a_source_that_was_built_with_others_is_exported_alone(context):
    sources = [joinable(1), joinable(2)]
    build_programs(context, sources)
    import_binaries(context, sources, export_binaries(context, sources))
    cache.clear()
    built, compiled = build_programs(context, sources)
    assert ([result_of(context, program) for program in built], compiled) == ([2, 3], 0)


def test_binaries_reload_on_pocl(pocl_device, folder):
    assert [results(open_context(pocl_device), 5) for _ in range(2)] == [([6], 1), ([6], 0)]


def test_progress_counts_only_what_is_compiled(context):
    results(context, 1)
    calls = []
    build_programs(context, [adding(number) for number in (1, 2, 3)], lambda *call: calls.append(call))
    assert calls == [(0, 2), (1, 2), (2, 2)]


def test_a_failed_build_carries_the_log_and_a_good_one_is_silent(context):
    with pytest.raises(ClinferError, match="no_such_name"):
        build_programs(context, [Source("__kernel void bad() { no_such_name; }")])
    with warnings.catch_warnings(action="error"):
        assert results(context, "2.5f") == ([3], 1)


def test_not_a_number_is_not_optimised_away(context):
    text = "__kernel void test(__global int* values) { *values = 7 * isnan(sqrt(-(float)*values)); }"
    assert result_of(context, build_programs(context, [Source(text)])[0][0]) == 7


def test_a_truncated_or_refused_binary_is_compiled_again(context, folder):
    results(context, 1)
    (path,) = folder.glob("programs/*")
    path.write_bytes(path.read_bytes()[:100])
    assert results(context, 1) == ([2], 1)
    cache.write("programs", path.stem, [b"a sound entry that is no binary"])
    assert results(context, 1) == ([2], 1)
    assert results(context, 1) == ([2], 0)


def test_a_changed_driver_never_gets_the_old_binaries(context):
    results(context, 1)
    assert results(replace(context, identity="after an update"), 1) == ([2], 1)


def test_exported_binaries_need_no_compiler_and_no_disk(context, folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(folder / "file"))
    sources = [adding(1), adding(2)]
    import_binaries(context, sources, export_binaries(context, sources))
    assert results(context, 1, 2) == ([2, 3], 0)


def test_eight_cold_starts_at_once_all_get_the_right_answer(cpu_device, folder):
    code = "from tests.device.rig import add_on; print(add_on('cpu'))"
    starts = [start_python(code, CLINFER_DRIVERS=cpu_device.library) for _ in range(8)]
    assert [output_of(start) for start in starts] == ["42"] * 8
    assert len(list(folder.glob("programs/*"))) == 1


def test_ctrl_c_abandons_the_builds_that_have_not_started(folder):
    builder = start_python("""
        import signal
        from clinfer.device.context import open_context
        from clinfer.device.discovery import select_device
        from clinfer.device.programs import build_programs
        from tests.device.rig import adding
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def announce(done, total):
            if done == 1:
                print(flush=True)
        try:
            build_programs(open_context(select_device("cpu")), [adding(n) for n in range(2000)], announce)
        except KeyboardInterrupt:
            print("stopped")
    """)
    builder.stdout.readline()
    builder.send_signal(signal.SIGINT)
    assert output_of(builder) == "stopped"
    assert len(list(folder.glob("programs/*"))) < 500


@pytest.mark.nvidia
def test_late_ptx_takes_effect_when_compiled_and_when_reloaded(nvidia_device, folder):
    if not nvidia_device.capabilities.warpgroup_mma:
        pytest.skip("needs a Hopper GPU")
    text = """__kernel void late(__global int* values) {
        int value = *values;
        asm volatile("//LATE add.s32 %0, %0, 8;" : "+r"(value));
        *values = value;
    }"""
    context = open_context(nvidia_device)
    for expected_count in (1, 0):
        (program,), count = build_programs(context, [Source(text, exact_architecture=True)])
        assert (result_of(context, program), count) == (9, expected_count)


def test_a_program_holds_a_function_once_unless_what_it_uses_differs(cpu_device, folder):
    def calling(step, factor):
        functions = {"step": f"value + {step}", "step_twice": "step(step(value))", "scaled": "value * FACTOR"}
        return Source(
            f"#define FACTOR {factor}\n"
            + "".join(
                f"int {name}(int value) {{\n    return {text};\n}}\n" for name, text in functions.items()
            )
            + "__kernel __attribute__((reqd_work_group_size(1, 1, 1)))\n"
            "void test(__global int* values) {\n    *values = scaled(step_twice(*values));\n}\n"
        )

    context, batch = open_context(cpu_device), (calling(1, 10), calling(1, 100), calling(2, 10))
    assert [joined(batch).text.count(f"int {name}(") for name in ("step", "step_twice", "scaled")] == [
        2,
        2,
        3,
    ]
    assert [result_of(context, program) for program in build_programs(context, batch)[0]] == [30, 300, 50]


def test_programs_are_cut_outside_a_repeated_block():
    def lengths(crossings):
        sources = [replace(joinable(10 + n), crossings=count) for n, count in enumerate(crossings)]
        return sorted(map(len, in_batches(sources, 2)))

    assert lengths([1] * 12) == [6, 6]
    assert lengths([1] * 4 + [9] * 5 + [1] * 3) == [6, 6]
    assert lengths([1] * 5 + [9] * 4 + [1] * 3) == [4, 8]


def test_a_relay_borrows_most_of_its_kernels_or_none(cpu_device, folder):
    context = open_context(cpu_device)

    def built(numbers):
        programs, compiled = build_programs(context, [*map(joinable, numbers)])
        assert [result_of(context, program) for program in programs] == [number + 1 for number in numbers]
        return compiled, len({program.handle.int_ptr for program in programs})

    first, second = range(12), range(9, 21)
    assert [*map(built, (first, second, first, second))] == [(12, 1), (12, 1), (0, 1), (0, 1)]
    assert built(range(11, 23)) == (2, 2)
    assert built([0, 1, 30, 2, 3, 4, 5, 31, 6, 7, 8]) == (11, 1)


def test_a_cpu_compiler_keeps_no_trial_and_no_large_block_in_its_heap(cpu_device):
    code = f"""
        import ctypes
        from clinfer.device import compilers
        from clinfer.device.probe import child, vendor
        calls, place = [], {(cpu_device.library, *cpu_device.place[1:])}

        def noting(method):
            return lambda platform, name, *rest: (method(platform, name, *rest), calls.append(name))[0]

        vendor.Platform.call = noting(vendor.Platform.call)
        vendor.Platform.create = noting(vendor.Platform.create)
        list(child.try_device(*place))
        made = [sum(name.startswith("clCreate" + kind) for name in calls) for kind in ("Program", "Kernel")]
        print(made == [calls.count("clReleaseProgram"), calls.count("clReleaseKernel")] != [0, 0])

        compilers._workbench(*place)
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(30 << 20)))  # glibc would learn from this
        print(bool(ctypes.c_size_t.from_address(libc.malloc(20 << 20) - 8).value & 2))  # it is mapped apart
    """
    assert run_python(code).split() == ["True", "True"]
