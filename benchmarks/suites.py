"""The suites. Each is a function from the chosen models and sizes to a table that is yet to be measured."""

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import catalog
from benchmarks.catalog import MODELS, Case
from benchmarks.contenders import Contender
from benchmarks.engines import FRAMES_A_SECOND
from benchmarks.references import sums_saturate
from benchmarks.tables import Column, Row, Table, Target, derived, fact, ms, paired_ratio, ratio

MEGA = 1e-6


@dataclass(frozen=True)
class Choice:
    """What the command line narrows or widens. Left empty, each suite takes its own."""

    models: Sequence[str] = ()
    batches: Sequence[int] = ()
    exporter: str = "dynamo"
    length: int = 0
    platform: str = ""
    kind: str = ""
    against: str = ""
    portable: bool = False

    def cases(self, models: Sequence[str], batches: Sequence[int] = ()) -> list[Case]:
        return [
            Case(model, batch, self.exporter, length=self.length)
            for model in self.models or models
            for batch in self.batches or batches or [MODELS[model].batch]
        ]


def _ours(case: Case, **options: object) -> Contender:
    return Contender("clinfer", case, **options)  # type: ignore[arg-type]


def _versus(case: Case, ours: Contender, *peers: str) -> Row:
    rivals = {
        peer: Contender(peer, case, ours.precision, burst=ours.burst, cores=ours.cores) for peer in peers
    }
    return Row(str(case), {"clinfer": ours, **rivals})


def _times(*names: str) -> dict[str, Column]:
    return {f"{name} ms": ms(name) for name in names}


def _over_best(*peers: str) -> Column:
    return derived(lambda ours, *theirs: ours / min(theirs), ms("clinfer"), *map(ms, peers))


def _cpu_ms(name: str = "clinfer") -> Column:
    return lambda results: results[name].cpu_ms


_COSTS = {"launches": fact("clinfer", "launches"), "CPU ms a run": _cpu_ms()}


def cpu(choice: Choice) -> Table:
    """fp32, host to host, against ONNX Runtime and OpenVINO on the same cores"""
    rows = [_versus(case, _ours(case), "onnxruntime", "openvino") for case in choice.cases(catalog.CPU)]
    columns = _times("clinfer", "onnxruntime", "openvino") | {
        "÷ onnxruntime": ratio("clinfer", "onnxruntime"),
        "÷ best": _over_best("onnxruntime", "openvino"),
    }
    five = tuple(str(Case(model, MODELS[model].batch)) for model in catalog.ENGINE)
    targets = [
        Target("÷ onnxruntime", 1.0, mean=True),
        Target("÷ onnxruntime", 1.4),
        Target("÷ onnxruntime", 1.5, mean=True, rows=five),
        Target("÷ best", 0.75, mean=True),
        Target("÷ best", 1.0),
    ]
    if choice.platform == "Portable Computing Language":
        targets = [Target("÷ onnxruntime", 2, mean=True), Target("÷ onnxruntime", 2)]
    return Table("fp32, host to host, beside the CPU engines", rows, columns | _COSTS, targets)


def sweep(choice: Choice) -> Table:
    """many architectures beside the best peer, the worst first: fp32 on a CPU, and fp16 on a CUDA GPU"""
    on_cpu = choice.kind == "cpu"
    peers = ("onnxruntime", "openvino") if on_cpu else ("compile",)
    options = {} if on_cpu else {"precision": "fp16", "on_device": True}
    rows = [_versus(case, _ours(case, **options), *peers) for case in choice.cases(catalog.SWEEP)]
    columns = _times("clinfer", *peers) | {
        "÷ best": _over_best(*peers),
        "launches": fact("clinfer", "launches"),
    }
    light = tuple(str(case) for case in replace(choice, models=()).cases(catalog.LIGHT))
    targets = [Target("÷ best", 1.0), Target("÷ best", 0.75 if on_cpu else 0.65, mean=True)]
    targets += [Target("÷ best", 0.9, rows=light)] * on_cpu
    return Table("Many architectures", rows, columns, targets, worst_first="÷ best")


def recurrent(choice: Choice) -> Table:
    """a hundred steps of LSTM and GRU layers in fp16, against cuDNN under a CUDA graph"""
    cases = replace(choice, exporter="script").cases([*catalog.RECURRENT], [1, 32])
    rows = [_versus(case, _ours(case, precision="fp16", on_device=True), "cuda-graph") for case in cases]
    columns = _times("clinfer", "cuda-graph") | {"÷ cuda-graph": ratio("clinfer", "cuda-graph")}
    return Table("Recurrent layers, inputs on the device", rows, columns, [Target("÷ cuda-graph", 1)])


def real(choice: Choice) -> Table:
    """OCR, speech, a quantised encoder, two detectors and CLIP, wholly on the device"""
    rows = [_versus(case, _ours(case), "onnxruntime") for case in choice.cases(catalog.REAL)]
    columns = _times("clinfer", "onnxruntime") | {"÷ onnxruntime": ratio("clinfer", "onnxruntime")}
    return Table("Models that users bring, fp32, host to host", rows, columns | _COSTS)


def accuracy(choice: Choice) -> Table:
    """both exporters, fixed and open sizes, fp32 and fp16, against ONNX Runtime's outputs"""
    rows = []
    for case in choice.cases(catalog.ENGINE):
        forms = {str(case): case}
        if MODELS[case.model].origin == "torch":
            variants = [
                replace(case, exporter=exporter, open_sizes=open_sizes)
                for exporter in ("dynamo", "script")
                for open_sizes in (False, True)
            ]
            forms = {f"{variant}, {variant.exporter}": variant for variant in variants}
        for label, form in forms.items():
            rows.append(Row(label, {"fp32": _ours(form), "fp16": _ours(form, precision="fp16")}))
    columns = _times("fp32", "fp16") | {
        "launches": fact("fp32", "launches"),
        "fp32 error in millionths": derived(lambda error: error * 1e6, lambda results: results["fp32"].error),
    }
    return Table("Every export", rows, columns, [Target("fp32 error in millionths", 100)])


def start(choice: Choice) -> Table:
    """process start to first result on two cores, with an empty cache and a warm one"""
    models = (
        "resnet50",
        "mobilenetv2",
        "vit",
        "minilm",
        "minilm-int8",
        "ocr-det",
        "ocr-rec",
        "piper",
        "yolo",
    )
    rows = []
    for case in choice.cases(models):
        earlier = {"earlier": Contender("earlier-start", case, cores=2, source=choice.against)}
        ours = {"clinfer": Contender("clinfer-start", case, cores=2)}
        rows.append(Row(str(case), ours | earlier if choice.against else ours))
    own = partial(fact, "clinfer")
    megabytes = [own(key, MEGA) for key in ("cold_bytes", "peer_bytes", "runtime_bytes")]
    columns = {
        "cold, s": own("cold_s"),
        "cold ÷ peer": derived(operator.truediv, own("cold_s"), own("peer_s")),
        "warm, s": own("warm_s"),
        "warm ÷ peer": derived(operator.truediv, own("warm_s"), own("peer_s")),
        "200th result, s": own("job_s"),
        "200th ÷ peer": derived(operator.truediv, own("job_s"), own("peer_job_s")),
        "200th ÷ earlier": derived(operator.truediv, own("job_s"), fact("earlier", "job_s")),
        **dict(zip(("cold MB", "peer's MB", "runtime's MB"), megabytes, strict=True)),
        "MB ÷ allowed": derived(lambda ours, theirs, runtime: ours / (1.5 * theirs + runtime), *megabytes),
    }
    targets = [
        Target("cold, s", 10, rows=(str(Case("resnet50")),)),
        Target("warm, s", 1.5, rows=(str(Case("resnet50")),)),
        Target("cold ÷ peer", 12),
        Target("cold ÷ peer", 6, mean=True),
        Target("warm ÷ peer", 1.3, mean=True),
        *[Target("200th ÷ earlier", 1)] * bool(choice.against),
        Target("MB ÷ allowed", 1),
    ]
    return Table("Start to first result, two cores", rows, columns, targets)


def gpu_start(choice: Choice) -> Table:
    """opening a session with open sizes in fp16, to its first result and its full speed, with empty caches"""
    cases = [replace(case, open_sizes=True) for case in choice.cases(["resnet50-hf", "bert", "bert-dynamic"])]
    rows = [Row(case.model, {"clinfer": Contender("clinfer-gpu-start", case, "fp16")}) for case in cases]
    columns = {"first result, s": fact("clinfer", "first_s"), "full speed, s": fact("clinfer", "full_s")}
    return Table("A cold start", rows, columns, [Target("first result, s", 8), Target("full speed, s", 30)])


def shapes(choice: Choice) -> Table:
    """what a hundred new shapes cost after the first run"""
    batches = {"minilm": 4, "ocr-rec": 3, "ocr-det": 1}
    cases = [
        replace(case, open_sizes=True)
        for model in choice.models or batches
        for case in replace(choice, models=()).cases([model], [batches.get(model, 4)])
    ]
    timed = tuple(str(case) for case in cases[:1])  # beside the OCR models' long runs, 1 ms is noise
    columns = {
        "new shapes": fact("clinfer", "shapes"),
        "kernels built": fact("clinfer", "kernels_built"),
        "extra ms, median": fact("clinfer", "median_extra_ms"),
        "extra ms, 95th percentile": fact("clinfer", "p95_extra_ms"),
        "extra ms, largest": fact("clinfer", "largest_extra_ms"),
        "largest in the first session alone": fact("clinfer", "largest_single_extra_ms"),
        "largest between two repeats": fact("clinfer", "largest_noise_ms"),
        "device MB gained": fact("clinfer", "memory_growth_bytes", MEGA),
    }
    targets = [
        Target("kernels built", 0),
        Target("extra ms, 95th percentile", 1, rows=timed),
        Target("extra ms, largest", 1, rows=timed),
        Target("device MB gained", 0),
    ]
    rows = [_versus(case, Contender("clinfer-shapes", case)) for case in cases]
    return Table("A new shape, over a repeat of it", rows, columns, targets)


def call(choice: Choice) -> Table:
    """the fixed cost of a call, a chunk of a voice detector, and a thousand trips of a tiny Loop"""
    limits = {"silero": 1.1, "tiny-loop": 5}
    rows = [_versus(case, _ours(case), "onnxruntime") for case in choice.cases(["one-node", *limits])]
    columns = {
        f"{name} µs": derived(lambda time: time * 1e3, ms(name)) for name in ("clinfer", "onnxruntime")
    }
    targets = [Target("÷ onnxruntime", limit, rows=(str(Case(name)),)) for name, limit in limits.items()]
    targets.append(Target("clinfer µs", 60, rows=(str(Case("one-node")),)))
    columns["÷ onnxruntime"] = ratio("clinfer", "onnxruntime")
    return Table("Tiny models, host to host", rows, columns, targets)


def scaling(choice: Choice) -> Table:
    """time and memory from a batch of 1 to 10"""
    rows = []
    for case in choice.cases(["resnet50", "minilm"], [2, 5, 10]):
        many = replace(case, open_sizes=True)
        rows.append(Row(str(many), {"one": _ours(replace(many, batch=1)), "many": _ours(many)}))
    batch = fact("many", "batch")
    memory = [fact(name, "device_bytes", MEGA) for name in ("one", "many")]
    columns = {
        "batch 1 ms": ms("one"),
        "this batch ms": ms("many"),
        "time ÷ work": derived(lambda growth, work: growth / work, ratio("many", "one"), batch),
        "batch 1 device MB": memory[0],
        "this batch device MB": memory[1],
        "memory ÷ work": derived(lambda one, many, work: many / one / work, *memory, batch),
    }
    return Table(
        "Growth with the batch", rows, columns, [Target("time ÷ work", 1), Target("memory ÷ work", 1)]
    )


def cores(choice: Choice) -> Table:
    """a CPU device on 1, 2, 4 and more cores"""
    available = len(os.sched_getaffinity(0))
    counts = [1 << power for power in range(available.bit_length())]
    rows = [
        replace(_versus(case, _ours(case, cores=count), "onnxruntime"), label=f"{case}, {count} cores")
        for case in choice.cases(["resnet50", "bert"])
        for count in counts
    ]
    columns = _times("clinfer", "onnxruntime") | {"÷ onnxruntime": ratio("clinfer", "onnxruntime")}
    return Table("Growth with the cores", rows, columns)


def memory(choice: Choice) -> Table:
    """peak memory of the process, with a warm cache"""
    rows = []
    for case in choice.cases(catalog.ENGINE):
        row = _versus(case, _ours(case, warm=True), "onnxruntime", "bare-python")
        rows.append(
            Row(row.label, row.contenders | {"bare-opencl": Contender("bare-opencl", case, warm=True)})
        )
    peak = partial(fact, key="peak_bytes", scale=MEGA)
    runtime = derived(lambda both, python: both - python, peak("bare-opencl"), peak("bare-python"))
    share = derived(
        lambda ours, theirs, own: (ours - own) / theirs, peak("clinfer"), peak("onnxruntime"), runtime
    )
    columns = {
        "clinfer MB": peak("clinfer"),
        "onnxruntime MB": peak("onnxruntime"),
        "OpenCL runtime MB": runtime,
        "ours less that ÷ theirs": share,
    }
    return Table("Peak resident memory", rows, columns, [Target("ours less that ÷ theirs", 1)])


def host(choice: Choice) -> Table:
    """fp32, host to host, against the other portable GPU engines; device memory"""
    cases = choice.cases(["resnet50", "mobilenetv2"], [1])
    rows = [_versus(case, _ours(case), "webgpu", "tinygrad") for case in cases]
    held, weights = fact("clinfer", "device_bytes", MEGA), fact("clinfer", "file_bytes", MEGA)
    columns = _times("clinfer", "webgpu", "tinygrad") | {
        "times as fast": derived(min, ratio("webgpu", "clinfer"), ratio("tinygrad", "clinfer")),
        "device MB": held,
        "÷ (1.3 × weights + 30 MB)": derived(lambda used, size: used / (1.3 * size + 30), held, weights),
    }
    targets = [
        Target("times as fast", 4, at_most=False),
        Target("÷ (1.3 × weights + 30 MB)", 1, rows=(str(Case("resnet50")),)),
    ]
    return Table("fp32, host to host, beside the portable GPU engines", rows, columns | _COSTS, targets)


def fp16(choice: Choice) -> Table:
    """fp16 on the device, against eager PyTorch, a CUDA graph and torch.compile"""
    rows = []
    for case in choice.cases(catalog.HEADLINE, [1, 32]):
        row = _versus(case, _ours(case, precision="fp16", on_device=True), "eager", "cuda-graph", "compile")
        rows.append(Row(row.label, row.contenders | {"host to host": _ours(case, precision="fp16")}))
    columns = _times("clinfer", "eager", "cuda-graph", "compile") | {
        "÷ eager": ratio("clinfer", "eager"),
        "÷ compile": ratio("clinfer", "compile"),
        "host to host ms": ms("host to host"),
        "that ÷ resident": ratio("host to host", "clinfer"),
    }
    targets = [Target("÷ eager", 1), Target("÷ compile", 0.72, mean=True), Target("÷ compile", 0.9)]
    targets.append(Target("that ÷ resident", 1.25, rows=(str(Case("resnet50", 32)),)))
    return Table("fp16, inputs on the device", rows, columns | _COSTS, targets)


def open_sizes(choice: Choice) -> Table:
    """fp16 with batch and sequence sizes left open, against the same fixed"""
    ours = partial(_ours, precision="fp16", on_device=True)
    rows = [
        Row(str(case), {"fixed": ours(case), "open": ours(replace(case, open_sizes=True))})
        for case in choice.cases(catalog.HEADLINE, [1, 32])
    ]
    columns = _times("fixed", "open") | {
        "÷ fixed": ratio("open", "fixed"),
        "launches": fact("open", "launches"),
    }
    return Table("fp16, open sizes", rows, columns, [Target("÷ fixed", 1.15)])


def fp32(choice: Choice, portable: bool = False) -> Table:
    """fp32 on the device, against PyTorch under a CUDA graph with TF32 off"""
    cases = choice.cases(catalog.HEADLINE, [1, 32])
    rows = [_versus(case, _ours(case, on_device=True, portable=portable), "cuda-graph") for case in cases]
    columns = _times("clinfer", "cuda-graph") | {"÷ cuda-graph": ratio("clinfer", "cuda-graph")}
    title = "fp32, inputs on the device" + (", portable kernels only" if portable else "")
    return Table(title, rows, columns | _COSTS, [Target("÷ cuda-graph", 2 if portable else 1.3, mean=True)])


def portable(choice: Choice) -> Table:
    """the same with the portable GPU kernels alone"""
    return fp32(choice, portable=True)


def halves(choice: Choice) -> Table:
    """the portable GPU kernels alone, in fp16 against themselves in fp32"""
    cases = choice.cases(catalog.HEADLINE, [1, 32])
    ours = partial(_ours, on_device=True, portable=True)
    rows = [Row(str(case), {name: ours(case, precision=name) for name in ("fp16", "fp32")}) for case in cases]
    quantiles = {"÷ fp32": 0.5, "95% from": 0.025, "to": 0.975}
    columns = _times("fp16", "fp32")
    columns |= {name: paired_ratio("fp16", "fp32", quantile) for name, quantile in quantiles.items()}
    large = tuple(str(case) for case in cases if case.batch >= 32)
    targets = [Target("÷ fp32", 1), *([Target("÷ fp32", 0.75, rows=large)] if large else [])]
    return Table("fp16 beside fp32, inputs on the device, portable kernels only", rows, columns, targets)


def twins(choice: Choice) -> Table:
    """whole models in fp16 on the twin of each AMD and Intel matrix unit; their times mean nothing"""
    units = ("amd-rdna3", "amd-rdna4", "amd-cdna3", "intel-arc", "intel-xe2")
    rows = [
        Row(str(case), {unit: _ours(case, precision="fp16", record=unit) for unit in units})
        for case in choice.cases(catalog.HEADLINE, [1])
    ]
    columns = {
        unit: derived(lambda cosine: (1 - cosine) * 1e6, lambda results, unit=unit: results[unit].cosine)
        for unit in units
    }
    return Table("1 − the cosine to ONNX Runtime's outputs, in millionths", rows, columns)


def product(choice: Choice) -> Table:
    """a 4096³ fp16 product, against cuBLAS"""
    case = Case("product", length=choice.length or MODELS["product"].length)
    row = _versus(case, _ours(case, precision="fp16", on_device=True, burst=10), "cublas")
    columns = {
        f"{name} TFLOP/s": derived(lambda time: 2 * case.length**3 / time * 1e-9, ms(name))
        for name in row.contenders
    }
    columns["share of cuBLAS"] = ratio("cublas", "clinfer")
    rows = [replace(row, label=f"{case.length}³")]
    return Table("fp16 product", rows, columns, [Target("share of cuBLAS", 0.95, at_most=False)])


def bandwidth(choice: Choice) -> Table:
    """elementwise, norm and softmax kernels on 256 MB, against a copy"""
    elements = choice.length * 1024 or MODELS["softmax"].length
    copy = Contender("copy", Case("softmax", length=elements), burst=10)
    rows = [
        Row(name, {"clinfer": _ours(Case(name, length=elements), on_device=True, burst=10), "copy": copy})
        for name in ("elementwise", "layernorm", "softmax")
    ]
    columns = {
        f"{name} GB/s": derived(lambda time: 8 * elements / time * MEGA, ms(name))
        for name in rows[0].contenders
    }
    columns["share of copy"] = ratio("copy", "clinfer")
    title = f"Kernels that read {4 * elements >> 20} MB of fp32 and write as much"
    return Table(title, rows, columns, [Target("share of copy", 0.8, at_most=False)])


def waiting(choice: Choice) -> Table:
    """CPU use at 30 runs a second, spinning and sleeping"""
    rows = [
        Row(str(case), {wait: _ours(case, precision="fp16", wait=wait) for wait in ("spin", "sleep")})
        for case in choice.cases(["resnet50"], [1])
    ]
    columns = {
        f"{wait}, % of a core": derived(lambda used, period: 100 * used / period, _cpu_ms(wait), ms(wait))
        for wait in ("spin", "sleep")
    }
    return Table(
        f"CPU use at {FRAMES_A_SECOND} runs a second", rows, columns, [Target("sleep, % of a core", 15)]
    )


def versions(choice: Choice) -> Table:
    """this checkout against the one at --against, in pairs of turns"""
    if choice.portable:
        ways = {
            f"{case}, fp32, portable": _ours(case, on_device=True, portable=True)
            for case in choice.cases(catalog.HEADLINE, [1, 32])
        }
    elif choice.kind == "gpu":
        resident = choice.cases(catalog.HEADLINE, [1, 32])
        ways = {
            f"{case}, {precision}": _ours(case, precision=precision, on_device=True)
            for precision in ("fp16", "fp32")
            for case in resident
        }
        ways |= {
            f"{case}, fp16, host to host": _ours(case, precision="fp16")
            for case in choice.cases(catalog.HEADLINE, [1])
        }
    else:
        ways = {str(case): _ours(case) for case in choice.cases(catalog.CPU)}
    rows = [
        Row(label, {"clinfer": ours, "other": replace(ours, source=choice.against)})
        for label, ours in ways.items()
    ]
    quantiles = {"÷ other": 0.5, "95% from": 0.025, "to": 0.975}
    columns = {name: paired_ratio("clinfer", "other", quantile) for name, quantile in quantiles.items()}
    targets = [Target("÷ other", 1.03, mean=True)]
    targets += [Target("÷ other", 1.03)] * choice.portable
    return Table("Two versions", rows, _times("clinfer", "other") | columns, targets)


_WEIGHTS = {
    "weights ÷ file": derived(
        lambda held, size: held / size, fact("clinfer", "weight_bytes"), fact("clinfer", "file_bytes")
    ),
    "device MB": fact("clinfer", "device_bytes", MEGA),
}


def _quantised_on_cpu(choice: Choice, models: Sequence[str], mean: float | None) -> Table:
    peers = ["onnxruntime", *(["onnxruntime-default"] if sums_saturate() else [])]
    rows = []
    for case in choice.cases(models):
        if case.scheme == "tflite":
            rows.append(_versus(case, _ours(case), "litert"))
        elif MODELS[case.model].origin == "builder":
            prompt = choice.length or MODELS[case.model].length
            for label, length in {"one step": 1, f"a prompt of {prompt}": prompt}.items():
                part = replace(case, length=length)
                rows.append(replace(_versus(part, _ours(part), *peers), label=f"{case.model}, {label}"))
        else:
            rows.append(_versus(case, _ours(case), *peers))
    ratios = {f"÷ {peer}": ratio("clinfer", peer) for peer in (*peers, "litert")}
    targets = [Target("weights ÷ file", 1.1)]
    for peer in ("onnxruntime", "litert"):
        if labels := tuple(row.label for row in rows if peer in row.contenders):
            targets.append(Target(f"÷ {peer}", 1.3, rows=labels))
            if mean and peer == "onnxruntime":
                targets.append(Target(f"÷ {peer}", mean, mean=True, rows=labels))
    columns = _times("clinfer", *peers, "litert") | ratios | _WEIGHTS | _COSTS
    return Table("Quantised models, host to host, beside the CPU engines", rows, columns, targets)


def quantised_cpu(choice: Choice) -> Table:
    """8-bit and 4-bit models against ONNX Runtime and LiteRT on the same cores"""
    return _quantised_on_cpu(choice, [*catalog.QUANTISED_CPU, "mobilenetv2-tflite"], mean=1)


def quantised_held_out(choice: Choice) -> Table:
    """the same for three models that no default was chosen by"""
    return _quantised_on_cpu(choice, catalog.QUANTISED_HELD_OUT, mean=None)


def quantised_gpu(choice: Choice) -> Table:
    """8-bit and 4-bit models on the device, against our own time for the float ones"""
    rows, targets = [], []

    def add(case: Case, twin: str, precisions: Sequence[str], bound: float, portable: bool = False) -> None:
        is_network = case.model != "products-q4"
        case = replace(case, open_sizes=True, sampled=is_network)
        ours = partial(_ours, on_device=True, fixed=True, portable=portable, burst=1 if is_network else 10)
        label = f"{case.model} ×{case.batch}" + (", portable, beside fp32" if portable else "")
        contenders = {"clinfer": ours(case, precision=precisions[0])}
        if bound:
            contenders["float"] = ours(replace(case, model=twin), precision=precisions[1])
            targets.append(Target("÷ float", bound, rows=(label,)))
        rows.append(Row(label, contenders))

    for model in choice.models or ("resnet50-hf-qdq", "bert-dynamic", "bert-q4", "products-q4"):
        one, twin = replace(choice, models=[model]), MODELS[model].source
        first, *further = one.cases([], [32, 256])
        if model == "products-q4":
            for count in (1, 4, 16):
                add(replace(first, batch=count), "products-fp16", ["fp16"] * 2, 1 / 3)
        elif first.scheme == "qdq":
            add(first, twin, ["fp32", "fp16"], 0.7)
            add(first, twin, ["fp32", "fp32"], 0.6, portable=True)
            for case in further:
                add(case, twin, ["fp32"], 0)
        else:
            add(first, twin, ["fp16"] * 2, 1.25 if first.scheme == "q4" else 1)
    columns = _times("clinfer", "float") | {
        "÷ float": ratio("clinfer", "float"),
        "inputs a second": derived(
            lambda batch, time: 1e3 * batch / time, fact("clinfer", "batch"), ms("clinfer")
        ),
        "launches": fact("clinfer", "launches"),
    }
    title = "Quantised models beside their fp16 twins, inputs on the device"
    return Table(title, rows, columns | _WEIGHTS, [*targets, Target("weights ÷ file", 1.1)])


SUITES: dict[str, Callable[[Choice], Table]] = {
    **{suite.__name__: suite for suite in (cpu, real, accuracy, start, shapes, call, scaling, cores, memory)},
    **{suite.__name__: suite for suite in (host, fp16, fp32, portable, halves, product, bandwidth, waiting)},
    "open": open_sizes,
    "sweep": sweep,
    "recurrent": recurrent,
    "gpu-start": gpu_start,
    "twins": twins,
    "versions": versions,
    "quantised-cpu": quantised_cpu,
    "quantised-held-out": quantised_held_out,
    "quantised-gpu": quantised_gpu,
}
