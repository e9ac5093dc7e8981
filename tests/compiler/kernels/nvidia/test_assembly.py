"""With no GPU, clang turns NVIDIA's kernels into PTX and NVIDIA's `ptxas` assembles that. Nothing runs."""

import itertools
import re
import shutil
import subprocess
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from clinfer.assess.selftest import checks
from clinfer.assess.selftest.cases import CASES
from clinfer.compiler.kernels.families import costs_of
from clinfer.compiler.kernels.writer import KernelWriter, Tables
from clinfer.device.probe.vendor import build_options, for_exact_architecture
from clinfer.device.sources import Source
from tests.compiler.kernels.layers import product_of
from tests.compiler.kernels.nvidia.test_mapped_tiles import LAYERS, mapped_choices
from tests.small_models import NVIDIA, parse_model, plan

LIBRARY = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")  # libclc's built-in functions
HOPPER = replace(NVIDIA, chains=True, byte_dot="nvidia-dp4a")
# Outside a driver, ptxas allows more than 48 KB of local memory only for sm_90a.
AMPERE = replace(HOPPER, warpgroup_mma=False, local_memory=48 << 10)
TURING = replace(AMPERE, tensor_cores=False)
RECORDS = {75: TURING, 86: AMPERE, 90: HOPPER}

# What each variant must come to, in the cases that CI assembles.
INSTRUCTIONS = {
    "deep product": ["mma.sync", "wgmma.mma_async", "cp.async", "ldmatrix", "cp.async.bulk.tensor"],
    "open convolution": ["mma.sync", "wgmma.mma_async"],
    "open attention, with one sequence all padding": ["mma.sync", "wgmma.mma_async", "ex2.approx"],
    "convolution of images in strips": ["cp.async.bulk", "mbarrier.try_wait"],
    "layer norm": ["shfl.sync"],
    "deep integer product": ["mma.sync.aligned.m16n8k32", "wgmma.mma_async"],
    "few rows of 4-bit weights": ["mma.sync", "ld.global.cs"],
}


def run(*command):
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0 and b"are serialized" not in done.stderr, done.stderr.decode()[:3000]
    return done.stdout


def tool(package, name):
    return next(file.locate() for file in metadata.files(f"nvidia-cuda-{package}") if file.name == name)


def early_reads(machine_code):
    """The instructions that take a warpgroup's sums between its last product and the wait for them."""
    pending, found = set(), []
    for instruction in re.findall(r"/\*[0-9a-f]+\*/ +(.*?) *;", machine_code.decode()):
        if product := re.search(r"GMMA\.64x(\d+)x\S+ R(\d+)", instruction):
            pending |= set(range(int(product[2]), int(product[2]) + int(product[1]) // 2))
        elif "DEPBAR.LE gsb0, 0x0" in instruction:
            pending = set()
        elif pending & set(map(int, re.findall(r"\bR(\d+)", instruction))):
            found.append(instruction)
    return found


@pytest.fixture
def assemble(tmp_path):
    """Gives the PTX of sources that assembled."""
    clang = shutil.which("clang-15")
    if not (clang and LIBRARY.exists()):
        pytest.skip("needs clang-15 and libclc-15")
    ptxas = tool("nvcc", "ptxas")

    def assemble_one(source, architecture):
        (tmp_path / "kernel.cl").write_text(source.text)
        target = ["-target", "nvptx64-nvidia-nvcl", f"-march=sm_{min(architecture, 86)}"]  # clang 15's newest
        linked = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", LIBRARY]
        options = [*build_options("CL1.2").split(), "-Dasm=__asm__", "-O2", "-S"]
        options += ["-Xclang", "-cl-ext=+cl_khr_fp16"]
        ptx = run(clang, *options, *target, *linked, "-o-", tmp_path / "kernel.cl")
        ptx = re.sub(rb"\.version .*\n\.target .*", b".version 8.4\n.target sm_%d" % architecture, ptx)
        if (size := re.search(r"reqd_work_group_size\((\d+)", source.text)) and "//HEAD" not in source.text:
            ptx = re.sub(rb"\.entry[^{]*", rb"\g<0>.reqntid %d\n" % int(size[1]), ptx)  # as the driver does
        if source.exact_architecture:
            ptx = for_exact_architecture(ptx)
        (tmp_path / "kernel.ptx").write_bytes(ptx)
        name = f"sm_{architecture}{'a' * (architecture == 90)}"
        run(
            ptxas,
            "-v",
            "--gpu-name",
            name,
            "--output-file",
            tmp_path / "kernel.cubin",
            tmp_path / "kernel.ptx",
        )
        if b"wgmma" in ptx or b"cache_hint" in ptx:
            machine_code = run(tool("nvdisasm", "nvdisasm"), "-c", tmp_path / "kernel.cubin")
            assert early_reads(machine_code) == []
            assert (
                re.findall(rb"desc\[UR\d*[13579]\]", machine_code) == []
            )  # no pair of registers starts there
        return re.sub(r"//.*", "", ptx.decode())

    return lambda sources, architecture: "".join(assemble_one(item, architecture) for item in sources)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case.name in INSTRUCTIONS else pytest.mark.slow, id=case.name)
        for case in CASES
        if case.kind != "chain"
    ],
)
def test_every_variant_assembles_for_hopper(cpu_device, assemble, monkeypatch, case):
    device, sources = replace(cpu_device, capabilities=HOPPER), []
    monkeypatch.setattr(checks, "build_programs", lambda _, wanted: sources.extend(wanted))
    checks.build_checks(checks.list_checks(case, "fp16", device, 2), device)
    ptx = assemble(dict.fromkeys(sources), 90)
    assert [name for name in [".entry", *INSTRUCTIONS.get(case.name, [])] if name not in ptx] == []


def sources_of_each_warpgroup_variant(model):
    sized = product_of(model, HOPPER)
    deep = (item for item in costs_of(sized.group, HOPPER, sized.work) if item.lag and item.splits == 1)
    choices = {item.variant: item for item in deep if item.rows == item.columns == 128 or item.columns == 64}
    kernels = (item.write(KernelWriter(HOPPER, Tables()), sized.group) for item in choices.values())
    return [Source(kernel.source, exact_architecture=True) for kernel in kernels]


def test_sums_that_are_cast_at_once_are_awaited_first(assemble):
    sources = sources_of_each_warpgroup_variant(parse_model(*LAYERS["cast"]))
    assert len(sources) == 2
    assemble(sources, 90)
    unguarded = [replace(item, text=item.text.replace("pmevent 0;", "")) for item in sources]
    with pytest.raises(AssertionError, match="F2FP"):  # or the check is blind
        assemble(unguarded[-1:], 90)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_mapped_tiles_assemble_with_their_products_in_flight(assemble, name):
    few_units = replace(HOPPER, compute_units=3)
    sized = product_of(parse_model(*LAYERS[name]), few_units, open_size=211)
    kernels = [
        item.write(KernelWriter(few_units, Tables()), sized.group)
        for item in mapped_choices(sized, few_units)
    ]
    assert "setmaxnreg" in assemble([Source(item.source, exact_architecture=True) for item in kernels], 90)


@pytest.mark.parametrize("architecture", RECORDS)
def test_a_chain_assembles_for_each_generation(assemble, architecture):
    (case,) = (case for case in CASES if case.kind == "chain")
    ptx = assemble(plan(case.model(), RECORDS[architecture], precision="fp16").sources, architecture)
    assert "ld.acquire" in ptx and ("mma.sync" in ptx or "wgmma" in ptx) == (architecture >= 80)


def chain_of(model):
    (source,) = plan(
        model, replace(HOPPER, compute_units=132, local_memory=226 << 10), precision="fp16"
    ).sources
    return source


def widening_layers(rows):
    widths = [384, 1536, 384, 1152, 768, 2048]
    weights = ", ".join(f"float[{a}, {b}] W{n}" for n, (a, b) in enumerate(itertools.pairwise(widths)))
    body = " ".join(f"p{n} = MatMul(x{n}, W{n}) x{n + 1} = Relu(p{n})" for n in range(5))
    return parse_model(f"float[{rows}, 384] x0, {weights}", f"{body} y = Softmax(x5)")


def test_a_track_copies_its_weights_by_legal_instructions(assemble):
    source = chain_of(widening_layers(700))
    assemble([source], 90)
    with pytest.raises(AssertionError, match="desc"):  # or the check is blind
        assemble([replace(source, text=source.text.replace("and.b32 %0, %0, 0xffffff;", ""))], 90)


@pytest.mark.parametrize("rows", [3, 700])
def test_members_leave_their_registers_to_each_other(assemble, tmp_path, rows):
    def registers(source):
        assemble([source], 90)
        listing = run(tool("nvdisasm", "nvdisasm"), "-c", tmp_path / "kernel.cubin")
        return max(map(int, re.findall(rb"\bR(\d+)", listing)))

    source = chain_of(widening_layers(rows))
    uncleared = replace(source, text=re.sub(r"((sums|halves|left)(\[\d+\])+) = \{0\}", r"\1", source.text))
    assert registers(source) + 32 < registers(uncleared)


def test_bytes_take_the_dot_product_where_there_are_no_tensor_cores(assemble):
    case = next(case for case in CASES if case.name == "deep integer product")
    assert "dp4a" in assemble(plan(case.model(), TURING, precision="fp16").sources, 75)


def test_an_instruction_that_a_gpu_lacks_is_noticed(assemble):
    case = next(case for case in CASES if case.kind == "product")
    with pytest.raises(AssertionError, match=r"requires \.target sm_80"):
        assemble(plan(case.model(), AMPERE, precision="fp16").sources, 75)
