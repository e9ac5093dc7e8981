"""The edge pipeline beside OpenCV and ONNX Runtime.

python -m benchmarks.vision [preprocess] [detector] [adaptive]
"""

import argparse
import itertools
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

import clinfer
from benchmarks.catalog import Case
from benchmarks.files import model_path
from clinfer.engine.session import WarmSession
from clinfer.engine.trial.run import after_trial
from clinfer.vision import AdaptiveSession, Frame, Pipeline, Preprocess, from_iterable
from clinfer.vision.streaming.statistics import Report

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

HEIGHT, WIDTH, SIDE, BAR = 1080, 1920, 640, 140
DISTINCT_FRAMES = 12  # so that no frame is still in a core's cache when its turn comes again
CANDIDATES = 100  # the weights are random, so the threshold is set to pass as many boxes as a busy street has
IOU = 0.45
CAMERAS, CAMERA_FPS = 10, 60


def make_frames() -> list[np.ndarray]:
    """NV12: blocks of colour under fine noise."""
    random, frames = np.random.default_rng(0), []
    for _ in range(DISTINCT_FRAMES):
        luma = random.integers(30, 210, (HEIGHT // 40, WIDTH // 40)).repeat(40, 0).repeat(40, 1)
        chroma = random.integers(90, 170, (HEIGHT // 40, WIDTH // 40, 2)).repeat(20, 0).repeat(20, 1)
        planes = np.vstack([luma, chroma.reshape(-1, WIDTH)])
        frames.append((planes + random.integers(0, 12, planes.shape)).astype(np.uint8))
    return frames


def with_opencv(nv12: np.ndarray) -> np.ndarray:
    import cv2

    small = cv2.resize(cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12), (SIDE, SIDE - 2 * BAR))
    boxed = cv2.copyMakeBorder(small, BAR, BAR, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
    planes = np.ascontiguousarray(boxed.transpose(2, 0, 1)[None]).astype(np.float32)
    planes /= 255
    return planes


def with_umat(nv12: np.ndarray) -> object:
    """Left on the device and interleaved, which spares OpenCV the transpose."""
    import cv2

    small = cv2.resize(cv2.cvtColor(cv2.UMat(nv12), cv2.COLOR_YUV2RGB_NV12), (SIDE, SIDE - 2 * BAR))
    boxed = cv2.copyMakeBorder(small, BAR, BAR, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
    scaled = cv2.multiply(boxed, (1 / 255,) * 4, dtype=cv2.CV_32F)
    cv2.ocl.finish()
    return scaled


def lend_loader_to_opencv(kind: str) -> bool:
    """The system's OpenCL loader may not know the driver. The one that pyopencl has loaded does."""
    import cv2

    loaders = [word for word in Path("/proc/self/maps").read_text().split() if "/libOpenCL" in word]
    if loaders:
        os.environ.setdefault("OPENCV_OPENCL_RUNTIME", max(loaders, key=lambda path: "pyopencl" in path))
    os.environ.setdefault("OPENCV_OPENCL_DEVICE", f":{kind.upper()}:")
    return cv2.ocl.useOpenCL()


def in_turns(
    contenders: dict[str, Callable[[int], object]], seconds: float, rounds: int = 5
) -> dict[str, float]:
    """Each one's median milliseconds. They take turns, so that a noisy spell hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, work) in itertools.product(range(rounds), contenders.items()):
        work(0)
        deadline = time.perf_counter() + seconds / rounds
        for number in itertools.count(1):
            started = time.perf_counter()
            work(number % DISTINCT_FRAMES)
            times[name].append(time.perf_counter() - started)
            if started > deadline:
                break
    return {name: 1e3 * statistics.median(taken) for name, taken in times.items()}


def verdict(target: str, met: bool) -> None:
    print(f"- {target}: {'met' if met else 'MISSED'}")


def preprocess(options: argparse.Namespace, frames: list[np.ndarray]) -> None:
    import cv2

    declared = f"float[1,3,{SIDE},{SIDE}]"
    text = f'<ir_version: 8, opset_import: ["": 17]> m ({declared} x) => ({declared} y) {{ y = Relu(x) }}'
    session = WarmSession(onnx.parser.parse_model(text), device=options.device)
    plain, smooth = (Preprocess(session, fit="letterbox", antialias=choice) for choice in (False, True))
    expected = with_opencv(frames[0])
    error = 255 * np.abs(plain(Frame(frames[0], "nv12")).numpy() - expected).max()
    mapped = [plain.mapped(frame.shape) for frame in frames]
    for target, frame in zip(mapped, frames, strict=True):
        target[:] = frame

    def ours(prepare: Preprocess, arrays: list[np.ndarray]) -> Callable[[int], object]:
        return lambda number: (prepare(Frame(arrays[number], "nv12")), session.synchronize())

    contenders = {
        "OpenCV and numpy": lambda number: with_opencv(frames[number]),
        "clinfer": ours(plain, frames),
        "clinfer, antialiased": ours(smooth, frames),
    }
    on_gpu = session.device.kind == "gpu"
    if on_gpu:
        contenders["clinfer, frame in mapped memory"] = ours(plain, mapped)
        if lend_loader_to_opencv(session.device.kind):
            umat_error = 255 * np.abs(with_umat(frames[0]).get().transpose(2, 0, 1) - expected).max()
            print(f"OpenCV's UMat is within {umat_error:.2f} grey levels of its own CPU code.")
            contenders["OpenCV UMat"] = lambda number: with_umat(frames[number])
    times = in_turns(contenders, options.seconds / 4)
    print(f"\n### 1080p NV12 to a {SIDE}² letterbox, normalised, upload included: {session.device.name}\n")
    print("| | ms | speed against OpenCV and numpy |\n|---|--:|--:|")
    for name, taken in times.items():
        print(f"| {name} | {taken:.3f} | {times['OpenCV and numpy'] / taken:.1f}× |")
    print()
    verdict(f"within 1.5 grey levels of OpenCV ({error:.2f})", error <= 1.5)
    factor = 10 if on_gpu else 1
    verdict(f"over {factor}× OpenCV and numpy", times["OpenCV and numpy"] > factor * times["clinfer"])
    if "OpenCV UMat" in times:
        verdict(
            f"2× UMat on {cv2.ocl.Device.getDefault().name()}", times["OpenCV UMat"] >= 2 * times["clinfer"]
        )
    elif on_gpu:
        print("- 2× UMat: not measured, since OpenCV finds no GPU")


def detector_file(folder: Path) -> Path:
    """Exported in another process, which keeps PyTorch's memory and threads out of this one."""
    for exporter in "dynamo", "script":
        if (path := model_path(Case("yolo", exporter=exporter), folder)).exists():
            return path
    code = (
        "import sys, pathlib, benchmarks.files as f; "
        "f.make_file(f.Case('yolo', 1, 'script'), pathlib.Path(sys.argv[1]), True)"
    )
    subprocess.run([sys.executable, "-c", code, str(folder)], check=True)
    return path


def peer_boxes(table: np.ndarray, threshold: float) -> np.ndarray:
    """Corners in the frame, best first."""
    import cv2

    scores = table[4:].max(0)
    passing = table[:, scores > threshold]
    boxes = np.vstack([passing[:2] - passing[2:4] / 2, passing[2:4]]).T
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores[scores > threshold], passing[4:].argmax(0), threshold, IOU)
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])[list(kept)]
    return ((corners - [0, BAR] * 2) * (WIDTH / SIDE)).clip(0, [WIDTH, HEIGHT] * 2)


def check_detector(
    session: clinfer.InferenceSession, peer: object, nv12: np.ndarray, threshold: float
) -> None:
    """In two halves, since with random weights the least rounding changes which boxes pass."""
    (result,) = pipeline = Pipeline(session, [Frame(nv12, "nv12")], threshold=threshold, iou=IOU)
    feeds = {"pixel_values": pipeline.prepare(result.frame).numpy()}
    ours, theirs = (engine.run(None, feeds)[0][0] for engine in (session, peer))
    error = np.abs(ours[4:] - theirs[4:]).max(), np.abs(ours[:4] - theirs[:4]).max()
    cosine = min(
        np.vdot(mine, other) / np.linalg.norm(mine) / np.linalg.norm(other)
        for mine, other in zip(np.split(ours, [4]), np.split(theirs, [4]), strict=True)
    )
    verdict(
        f"ONNX Runtime's outputs (cosine {cosine:.5f}; scores within {error[0]:.1g}, boxes {error[1]:.1g})",
        cosine >= 0.999,
    )
    found, expected = (np.sort(boxes, 0) for boxes in (result.decision.boxes, peer_boxes(ours, threshold)))
    verdict(
        f"the {len(expected)} boxes that OpenCV's NMS keeps of them",
        found.shape == expected.shape and np.allclose(found, expected, atol=0.1),
    )


def open_peer(path: Path) -> object:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def playing(frames: list[np.ndarray], seconds: float, fps: float = 0, start: float = 0) -> Iterator[Frame]:
    """As fast as they are taken, or at a camera's pace."""
    began = time.perf_counter() + start
    for number in itertools.count():
        if fps:
            time.sleep(max(began + number / fps - time.perf_counter(), 0))
        if number >= seconds * fps if fps else time.perf_counter() - began > seconds:
            return
        yield Frame(frames[number % DISTINCT_FRAMES], "nv12")


def detector(options: argparse.Namespace, frames: list[np.ndarray]) -> None:
    path = detector_file(options.folder)
    on_gpu = after_trial(options.device).kind == "gpu"
    precision = options.precision or ("fp16" if on_gpu else "fp32")
    session = WarmSession(path, device=options.device, precision=precision, fallback="error")
    scores = session.run(None, {"pixel_values": with_opencv(frames[0])})[0][0, 4:].max(0)
    threshold = float(np.sort(scores)[-CANDIDATES])
    print(f"\n### 1080p NV12 frames, a YOLOv8n-sized detector in {precision}, boxes: {session.device.name}\n")
    print(
        "| | frames a second | p95 ms | p99 ms | dropped | cores | kB up, down a frame | boxes | stages, ms |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")

    # A warm-up, which loads the kernel for NV12 and sets memory aside for each camera.
    warm = Pipeline(
        session,
        *(playing(frames, 0.2) for _ in range(CAMERAS if on_gpu else 1)),
        threshold=threshold,
        iou=IOU,
    )
    warm.run()

    def stream(label: str, *sources: object) -> Report:
        pipeline, boxes = Pipeline(session, *sources, prepare=warm.prepare, postprocess=warm.postprocess), 0
        before = session.stats
        for result in pipeline:
            boxes += len(result.decision)
        report, after = pipeline.report(), session.stats
        up = (after.bytes_to_device - before.bytes_to_device) / (report.frames + report.dropped) / 1e3
        down = (after.bytes_from_device - before.bytes_from_device) / report.frames / 1e3
        stages = ", ".join(
            f"{stage} {taken:.2f}" for stage, taken in report.stage_ms.items() if stage != "decode"
        )
        print(
            f"| {label} | {report.fps:.1f} | {report.latency_ms['p95']:.1f} | "
            f"{report.latency_ms['p99']:.1f} | {report.dropped} | {report.cpu_cores:.1f} | "
            f"{up:.0f}, {down:.1f} | {boxes / report.frames:.0f} | {stages} |"
        )
        return report

    if on_gpu:
        flat_out = stream(
            "clinfer, flat out", playing(frames, options.seconds), playing(frames, options.seconds)
        )
        reports = []
        for label, gap in ("out of step", 1 / CAMERA_FPS / CAMERAS), ("all at one instant", 0):
            cameras = [
                playing(frames, options.seconds, CAMERA_FPS, gap * number) for number in range(CAMERAS)
            ]
            live = [from_iterable(camera, live=True) for camera in cameras]
            reports.append(stream(f"clinfer, {CAMERAS} cameras at {CAMERA_FPS}, {label}", *live))
        print(f"\nFlat out: {flat_out.power[0]}\n\nTen cameras: {reports[0].power[0]}\n")
        verdict("600 frames a second", flat_out.fps >= CAMERAS * CAMERA_FPS)
        verdict("ten cameras, p95 under 16 ms", all(report.latency_ms["p95"] < 16 for report in reports))
        verdict("ten cameras, no frame dropped", not any(report.dropped for report in reports))
        check_detector(session, open_peer(path), frames[0], threshold)
        return
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    peer = open_peer(path)

    def with_peers(nv12: np.ndarray) -> np.ndarray:
        return peer_boxes(peer.run(None, {"pixel_values": with_opencv(nv12)})[0][0], threshold)

    with_peers(frames[0])
    ours, theirs = [], []
    for _ in range(3):
        ours.append(stream("clinfer", playing(frames, options.seconds)).fps)
        started = time.perf_counter()
        counts = [
            len(with_peers(frames[number % DISTINCT_FRAMES]))
            for number, _ in enumerate(playing(frames, options.seconds))
        ]
        theirs.append(len(counts) / (time.perf_counter() - started))
        print(f"| OpenCV and ONNX Runtime | {theirs[-1]:.1f} | | | | | | {statistics.mean(counts):.0f} | |")
    print()
    ratio = statistics.median(ours) / statistics.median(theirs)
    verdict(f"at least the rate of OpenCV and ONNX Runtime ({ratio:.2f}×)", ratio >= 1)
    verdict(f"within 1 GB (this process peaked at {peak:.0f} MB)", peak < 1000)
    check_detector(session, peer, frames[0], threshold)


def adaptive(options: argparse.Namespace, frames: list[np.ndarray]) -> None:
    """Small inputs fit the budget on the CPU, large ones don't, and then they are small again."""
    text = """<ir_version: 8, opset_import: ["": 17]> m (float[n,1024] x) => (float[n,1] y) {
        a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) y = ReduceMax<axes=[1]>(c) }"""
    model = onnx.parser.parse_model(text)
    random = np.random.default_rng(0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.random((1024, 1024), np.float32), "w"))
    session = AdaptiveSession(
        model, frugal=options.frugal, fast=options.device, budget_ms=8, hold_seconds=0.5
    )
    small, large = ({"x": random.random((rows, 1024), np.float32)} for rows in (4, 4096))
    for each, feeds in itertools.product((session.frugal, session.fast), (small, large)):
        each.run(None, feeds)
    print("\n### AdaptiveSession at 30 runs a second, with a budget of 8 ms\n")
    for label, feeds, seconds in ("light", small, 1), ("heavy", large, 1.2), ("light again", small, 2.5):
        times = []
        for _ in playing(frames, seconds, 30):
            started = time.perf_counter()
            session.run(None, feeds)
            times.append(1e3 * (time.perf_counter() - started))
        print(f"- {label}: median {statistics.median(times):.2f} ms, ending on {session.active.device.name}")
    for line in (*session.switches, *session.power()):
        print(f"- {line}")


def main() -> None:
    parts = {part.__name__: part for part in (preprocess, detector, adaptive)}
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "clinfer-benchmarks"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vision", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default the first two")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--frugal", default="cpu", help="the other device, for `adaptive`")
    parser.add_argument("--precision", help="by default fp16 on a GPU and fp32 on a CPU")
    parser.add_argument("--seconds", type=float, default=3, help="for each row of the detector's table")
    parser.add_argument("--folder", type=Path, default=os.environ.get("CLINFER_BENCHMARK_MODELS", cache))
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    frames = make_frames()
    for name in options.parts or ["preprocess", "detector"]:
        parts[name](options, frames)


if __name__ == "__main__":
    main()
