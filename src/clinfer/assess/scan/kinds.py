"""The kinds of tie, their ways out, and the names and text that give each away."""

import re
from dataclasses import dataclass

NONE = "none"


@dataclass(frozen=True)
class Kind:
    title: str
    opencl: str
    hip: str


KINDS = {
    "cuda-device": Kind(
        "CUDA device",
        "export the model to ONNX and run it with clinfer",
        "unchanged: PyTorch's ROCm build answers to 'cuda'",
    ),
    "cuda-provider": Kind(
        "ONNX Runtime on CUDA", "clinfer.InferenceSession, with the same calls", "MIGraphXExecutionProvider"
    ),
    "cupy": Kind("CuPy", "pyopencl.array, or an ONNX graph on clinfer", "CuPy's ROCm build"),
    "numba-cuda": Kind("Numba CUDA", "rewrite in OpenCL C for PyOpenCL", "numba-hip"),
    "triton": Kind("Triton kernel", NONE, "Triton's AMD back end; tune again"),
    "cuda-kernel": Kind("CUDA kernel", "rewrite in OpenCL C", "convert with HIPIFY; check for 32-wide warps"),
    "ptx": Kind("PTX or GPU machine code", NONE, NONE),
    "cuda-api": Kind(
        "CUDA runtime or driver", "the OpenCL host API, or PyOpenCL", "the HIP runtime, through HIPIFY"
    ),
    "cudnn": Kind("cuDNN", "clinfer's kernels, for layers exported to ONNX", "MIOpen"),
    "cublas": Kind("cuBLAS", "CLBlast, or MatMul on clinfer", "hipBLAS"),
    "cuda-math": Kind(
        "cuFFT, cuSPARSE, cuSOLVER or cuRAND", "VkFFT for transforms; else none", "their hip* twins"
    ),
    "tensorrt": Kind("TensorRT", "run the engine's ONNX source with clinfer", "MIGraphX"),
    "nccl": Kind("NCCL", NONE, "RCCL"),
    "cuda-package": Kind("Package built on CUDA", NONE, "its ROCm port, if it has one"),
    "nvml": Kind("NVIDIA monitoring", NONE, "AMD SMI"),
    "wheel": Kind("Wheel pinned to CUDA", "the CPU wheel, and clinfer", "the ROCm wheel, if there is one"),
    "base-image": Kind("CUDA base image", "a plain image with the vendor's OpenCL driver", "a rocm/ image"),
    "container-runtime": Kind(
        "NVIDIA container runtime", "pass /dev/dri in", "pass /dev/kfd and /dev/dri in"
    ),
    "nvcc": Kind("CUDA build", "nothing to build: the driver compiles OpenCL C", "hipcc"),
    "gpu-flag": Kind(
        "Flag for one GPU architecture", "drop it: kernels are built on the target", "--offload-arch"
    ),
    "cpu-flag": Kind(
        "Flag for the building CPU",
        "name a baseline such as x86-64-v2; OpenCL C is built on the target",
        "name a baseline such as x86-64-v2",
    ),
    "rocm": Kind("ROCm", "an ONNX model on clinfer; kernels rewritten in OpenCL C", "unchanged"),
}

_CUDA_PACKAGES = (
    "cudf cuml cugraph rmm apex flash_attn transformer_engine cutlass nvidia.dali tinycudann cvcuda "
    "xformers flashinfer nvdiffrast spconv PyNvVideoCodec bitsandbytes cupynumeric cuvs pylibraft"
)
# Dotted Python names; the longest prefix decides. An empty kind marks calls that work without a GPU.
PYTHON_NAMES = {
    "torch.cuda": "cuda-device",
    **{
        f"torch.cuda.{name}": ""
        for name in [
            "is_available",
            "device_count",
            "empty_cache",
            "manual_seed",
            "manual_seed_all",
            "is_initialized",
            "amp",
            "OutOfMemoryError",
        ]
    },
    "torch.cuda.nccl": "nccl",
    "torch.distributed.Backend.NCCL": "nccl",
    "torch.backends.cudnn": "cudnn",
    "torch.backends.cudnn.is_available": "",
    "torch.utils.cpp_extension.CUDAExtension": "nvcc",
    **{
        f"faiss.{name}": "cuda-package"
        for name in ("StandardGpuResources", "index_cpu_to_gpu", "index_cpu_to_all_gpus")
    },
    "taichi.cuda": "cuda-device",
    "cv2.cuda": "cuda-package",
    "cv2.cuda.getCudaEnabledDeviceCount": "",
    "cv2.cuda_GpuMat": "cuda-package",
    "cv2.dnn.DNN_BACKEND_CUDA": "cudnn",
    "cupy": "cupy",
    "cupyx": "cupy",
    "cupy.cuda.nccl": "nccl",
    "cupy.cuda.cudnn": "cudnn",
    "cupy.cuda.cublas": "cublas",
    "cupy.cudnn": "cudnn",
    "cupy.cublas": "cublas",
    **{
        f"cupy.{name}": "cuda-kernel"
        for name in ("RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel")
    },
    "numba.cuda": "numba-cuda",
    "numba.cuda.is_available": "",
    "triton": "triton",
    "pycuda": "cuda-api",
    "cuda": "cuda-api",
    "cudnn": "cudnn",
    "nvidia.cudnn": "cudnn",
    "nvidia.cublas": "cublas",
    "nvidia.nccl": "nccl",
    "skcuda": "cublas",
    **dict.fromkeys(("tensorrt", "tensorrt_llm", "torch_tensorrt", "torch2trt", "polygraphy"), "tensorrt"),
    **dict.fromkeys(("pynvml", "GPUtil"), "nvml"),
    "migraphx": "rocm",
    **dict.fromkeys(_CUDA_PACKAGES.split(), "cuda-package"),
}

# Whole Python strings.
PYTHON_STRINGS = (
    (re.compile(r"cuda(:(\d*|%[dsi]|\{\w*\}))?|torch\.cuda\.\w+Tensor"), "cuda-device"),
    (re.compile(r"(?i)/(device:)?gpu:(\d*|%[dsi]|\{\w*\})|gpu_(hist|predictor)"), "cuda-device"),
    (re.compile(r"(/[\w./-]*/)?nvcc( +(-|\S+\.cu\b).*)?"), "nvcc"),
    (re.compile(r"[\w./*-]*[\w*]\.cu"), "nvcc"),
    (re.compile(r"CUDAExecutionProvider"), "cuda-provider"),
    (re.compile(r"TensorrtExecutionProvider"), "tensorrt"),
    (re.compile(r"(ROCM|MIGraphX)ExecutionProvider"), "rocm"),
    (re.compile(r"(?i)(cpu:gloo,)?(cuda:)?nccl"), "nccl"),
    (re.compile(r"(\S*/)?libcudnn\w*\.so[.\d]*"), "cudnn"),
    (re.compile(r"(\S*/)?libcublas(Lt)?\.so[.\d]*"), "cublas"),
    (re.compile(r"(\S*/)?libnvinfer\w*\.so[.\d]*|trtexec( +-.*)?"), "tensorrt"),
    (re.compile(r"(\S*/)?libnccl\.so[.\d]*"), "nccl"),
    (re.compile(r"(\S*/)?libcuda(rt)?\.so[.\d]*"), "cuda-api"),
    (re.compile(r"nvidia-smi( +-.*)?"), "nvml"),
)

Patterns = tuple[tuple[re.Pattern[str], str], ...]


def _patterns(*pairs: tuple[str, str]) -> Patterns:
    return tuple((re.compile(pattern), kind) for pattern, kind in pairs)


FLAGS = _patterns(
    (r"-m(arch|cpu)=native\b|(?<![\w-])-xHost\b|target-cpu=native\b|(?<![\w-])-mavx512", "cpu-flag"),
    (r"(?<![\w-])--?(gencode|generate-code|gpu-architecture|gpu-code)\b", "gpu-flag"),
    (r"(?<!\w)-arch[= ](sm_|compute_|native\b)|\barch=compute_\d", "gpu-flag"),
    (r"--offload-arch=|--amdgpu-target=", "rocm"),
)
WHEELS = _patterns(
    (
        r"\+cu\d{2,3}\b|/whl/(nightly/)?cu\d{2,3}\b|[a-z][-_]cu(da)?\d{2,3}x?\b|\bjax\[cuda|\[and-cuda\]|pypi\.nvidia\.com"
        r"|\b(onnxruntime|tensorflow|faiss|paddlepaddle)[-_]gpu\b|\b(pytorch-cuda|cudatoolkit|cuda-toolkit)\b",
        "wheel",
    ),
    (r"\+rocm\d|/whl/(nightly/)?rocm\d|\b(onnxruntime|tensorflow|cupy)-rocm\b", "rocm"),
)
_NAMED = r"(?i)(^|[\s\"',\[])(%s)(?![\w./-])"
REQUIREMENTS = WHEELS + _patterns(
    (_NAMED % r"(nvidia-|torch[-_])?tensorrt([-_](llm|cu\d+))?", "tensorrt"),
    (_NAMED % r"cupy(-cuda\d+x?)?", "cupy"),
    (_NAMED % "triton", "triton"),
    (_NAMED % "numba-cuda", "numba-cuda"),
    (_NAMED % "pycuda|cuda-python", "cuda-api"),
    (_NAMED % r"flash[-_]attn|transformer[-_]engine|cudf|cuml|xformers|bitsandbytes", "cuda-package"),
    (_NAMED % "pynvml|nvidia-ml-py3?|gputil", "nvml"),
    (_NAMED % r"(nvidia-)?cudnn(-cu\d+)?", "cudnn"),
    (_NAMED % r"nvidia-cublas(-cu\d+)?", "cublas"),
    (_NAMED % r"(nvidia-)?nccl(-cu\d+)?", "nccl"),
)
BUILDS = FLAGS + _patterns(
    (r"TORCH_CUDA_ARCH_LIST|CUDA_ARCHITECTURES", "gpu-flag"),
    (r"(?i)\bnvcc\b|(find_package|enable_language)\s*\(\s*CUDA|\bproject\s*\([^)]*\sCUDA\b", "nvcc"),
    (r"(?i)\bcuda_add_(library|executable)\b", "nvcc"),
    (r"-lcudnn\b|\blibcudnn|CUDA::cudnn", "cudnn"),
    (r"-lcublas|\blibcublas|CUDA::cublas", "cublas"),
    (r"-lnvinfer|\blibnvinfer|\btrtexec\b", "tensorrt"),
    (r"-lnccl\b|\blibnccl", "nccl"),
    (r"-lcuda(rt)?\b|CUDA::cudart", "cuda-api"),
)
# CMake names a library bare.
CMAKE = BUILDS + _patterns(
    *(
        (rf"(?i)\b(target_link_libraries|find_library|find_package)\s*\(.*?\b({names})\b", kind)
        for names, kind in (
            ("cudnn", "cudnn"),
            ("cublas(lt)?", "cublas"),
            ("nvinfer|tensorrt", "tensorrt"),
            ("nccl", "nccl"),
            ("cudart", "cuda-api"),
        )
    )
)
CONTAINERS = _patterns(
    (
        r"(?i)(^\s*FROM\s|^\s*ARG\s+\w+=|\bimage\"?:).*?(nvidia/|nvcr\.io|[:_.-]cuda|-gpu\b|[:_-]cu\d{3})",
        "base-image",
    ),
    (r"(?i)(^\s*FROM\s|^\s*ARG\s+\w+=|\bimage\"?:).*?\brocm/", "rocm"),
    (
        r"(runtime|driver|runtimeClassName)[:=]\s*[\"']?nvidia|nvidia\.com/gpu|\bdocker\b.*--gpus\b"
        r"|^\s*gpus:\s*all\b|\bNVIDIA_VISIBLE_DEVICES\b",
        "container-runtime",
    ),
)
_SETTING = r"(?i)(^[\s-]*|[{,]\s*)[\"']?\w*(%s)\w*[\"']?\s*[:=]\s*[\"']?%s[\"']?\s*([,}]|$)"
SETTINGS = _patterns(
    (_SETTING % ("device|accelerator", r"cuda(:\d+)?"), "cuda-device"),
    (_SETTING % ("backend", "nccl"), "nccl"),
    (r"^(?!.*CPUExecutionProvider).*\bCUDAExecutionProvider\b", "cuda-provider"),
    (r"\bTensorrtExecutionProvider\b|\bplatform:\s*\"tensorrt_plan\"", "tensorrt"),
)
# Files that only NVIDIA's software can load, whatever they hold.
COMPILED = {".engine": "tensorrt", ".trt": "tensorrt", ".ptx": "ptx", ".cubin": "ptx", ".fatbin": "ptx"}
NATIVE_SOURCE = _patterns(
    (r"\b__global__\b|<<<[^<>]*>>>", "cuda-kernel"),
    (
        r"\basm\b.*\"\s*(mma\.|wgmma\.|ldmatrix|cp\.async|shfl\.|lop3\.|prmt\.|(ld|st)\.(global|shared))",
        "ptx",
    ),
    (r"#\s*include\s*[<\"]cudnn|\bcudnn[A-Z]\w+\s*\(", "cudnn"),
    (r"#\s*include\s*[<\"]cublas|\bcublas[A-Z]\w+\s*\(", "cublas"),
    (r"#\s*include\s*[<\"]cu(fft|sparse|solver|rand)|\bcu(fft|sparse|solver|rand)[A-Z]\w+\s*\(", "cuda-math"),
    (r"#\s*include\s*[<\"]NvInfer|\bnvinfer1::", "tensorrt"),
    (r"#\s*include\s*[<\"]nccl|\bnccl[A-Z]\w+\s*\(", "nccl"),
    (
        r"#\s*include\s*[<\"]cuda(_\w+)?\.h|\bcuda[A-Z]\w+\s*\(|\bcu(Init|Mem\w+|Launch\w+|Ctx\w+)\s*\(",
        "cuda-api",
    ),
    (r"#\s*include\s*[<\"](thrust|cub|cutlass|ATen/cuda|c10/cuda)/", "cuda-api"),
    (r"\b(torch|at|c10)::kCUDA\b", "cuda-device"),
    (r"#\s*include\s*[<\"]hip/", "rocm"),
)

# Words that make a condition a test for the vendor's hardware or packages.
VENDOR_WORDS = re.compile(
    r"cuda|gpu|nvidia|cupy|triton|tensorrt|(?<![a-z])trt|nccl|cudnn|nvcc|nvml|rocm|apex|flash_att|numba",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Hit:
    """A tie within one piece of source."""

    line: int
    kind: str
    guarded: bool


def kinds_in(text: str, patterns: Patterns) -> list[str]:
    return [kind for pattern, kind in patterns if pattern.search(text)]
