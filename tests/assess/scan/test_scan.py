import json
import textwrap

import pytest

from clinfer import ClinferError
from clinfer.assess.scan import scan
from tests.assess.profile.programs import clinfer


def found(tmp_path, name, text):
    """Each finding as 'line kind', with a question mark if it is guarded."""
    (tmp_path / name).write_text(textwrap.dedent(text))
    result = scan(tmp_path)
    assert not result.problems
    return [f"{each.line} {each.kind}{'?' * each.guarded}" for each in result.findings]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("model.cuda()", ["1 cuda-device"]),
        ("x.to(f'cuda:{index}')", ["1 cuda-device"]),
        ("x.to('cuda:%d' % index)\nx.to('cuda:{}'.format(index))", ["1 cuda-device", "2 cuda-device"]),
        ("import jax\njax.devices('gpu')\ntf.device('/GPU:0')", ["2 cuda-device", "3 cuda-device"]),
        ("import torch.distributed as dist\ndist.init_process_group(dist.Backend.NCCL)", ["2 nccl"]),
        ("run('nvcc -O3 add.cu')\nload(sources=['add.cu'])\nnote = 'nvcc is missing'", ["1 nvcc", "2 nvcc"]),
        ("@vectorize(types, target='cuda')\ndef add(): pass", ["1 numba-cuda"]),
        ("import torch as t\nt.cuda.synchronize()", ["2 cuda-device"]),
        ("import cupy as cp\ncp.RawKernel(code, 'add')", ["1 cupy", "2 cuda-kernel"]),
        ("from numba import cuda, njit\n@cuda.jit\ndef add(): pass", ["1 numba-cuda", "2 numba-cuda"]),
        ("import triton.language as tl", ["1 triton"]),
        ("import importlib\nimportlib.import_module('tensorrt')", ["2 tensorrt"]),
        ("init_process_group(backend='nccl')", ["1 nccl"]),
        ("Session(path, providers=['CUDAExecutionProvider'])", ["1 cuda-provider"]),
        ("flags = ['-O3', '-march=native']\nnvcc = ['-gencode', 'x']", ["1 cpu-flag", "2 gpu-flag"]),
        (
            "Trainer(accelerator='gpu')\nCDLL('/usr/local/cuda/lib64/libcublas.so.12')",
            ["1 cuda-device", "2 cublas"],
        ),
        ("init_process_group('cpu:gloo,cuda:nccl')", ["1 nccl"]),
        ("import faiss\nfaiss.IndexFlatL2(3)\nfaiss.StandardGpuResources()", ["3 cuda-package"]),
        ("assert torch.cuda.is_available()", ["1 cuda-device"]),
        (
            "if not torch.cuda.is_available():\n    raise SystemExit\nx.cuda()",
            ["1 cuda-device", "3 cuda-device"],
        ),
        ("if not torch.cuda.is_available():\n    x.cuda()", ["2 cuda-device"]),
        (
            "import tensorrt as trt\nif mode == trt.INPUT:\n    x.cuda()",
            ["1 tensorrt", "2 tensorrt", "3 cuda-device"],
        ),
        ("if verbose:\n    x.cuda()", ["2 cuda-device"]),
        ("if verbose or torch.cuda.is_available():\n    x.cuda()", ["2 cuda-device"]),
        ("if torch.cuda.is_available():\n    pass\nelse:\n    x.cuda()", ["4 cuda-device"]),
        ("try:\n    import cupy\nexcept ImportError:\n    raise RuntimeError('install it')", ["2 cupy"]),
        ("try:\n    import cupy\nexcept KeyError:\n    pass", ["2 cupy"]),
    ],
)
def test_hard_uses(tmp_path, source, expected):
    assert found(tmp_path, "model.py", source) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("device = 'cuda' if torch.cuda.is_available() else 'cpu'", ["1 cuda-device?"]),
        ("device = 'cpu' if not torch.cuda.is_available() else 'cuda'", ["1 cuda-device?"]),
        ("fast = torch.cuda.device_count() > 0\nif fast:\n    x.cuda()", ["3 cuda-device?"]),
        (
            "def move(x):\n    if not torch.cuda.is_available():\n        return x\n    return x.cuda()",
            ["4 cuda-device?"],
        ),
        ("if device.type == 'cuda':\n    torch.cuda.synchronize()", ["2 cuda-device?"]),
        (
            "try:\n    import cupy\nexcept ImportError:\n    cupy = None\ncupy.zeros(3)",
            ["2 cupy?", "5 cupy?"],
        ),
        ("with contextlib.suppress(ImportError):\n    import tensorrt", ["2 tensorrt?"]),
        ("providers = ['CUDAExecutionProvider', 'CPUExecutionProvider']", ["1 cuda-provider?"]),
        ("@pytest.mark.skipif(not has_cuda, reason='')\ndef test():\n    x.cuda()", ["3 cuda-device?"]),
        ("for at in range(torch.cuda.device_count()):\n    torch.cuda.set_device(at)", ["2 cuda-device?"]),
        ("backends = {'cuda': 'nccl', 'xpu': 'xccl'}", ["1 nccl?"]),
        ("torch.backends.cudnn.benchmark = True", ["1 cudnn?"]),
    ],
)
def test_guarded_uses(tmp_path, source, expected):
    assert found(tmp_path, "model.py", source) == expected


def test_comments_docstrings_messages_and_questions_are_not_ties(tmp_path):
    source = '''
    """Build with -march=native, then call model.cuda()."""
    import barracuda, tritonclient  # import cupy
    from . import cuda
    print("cuda", "compiled with -gencode")
    on_gpu = name == "cuda" or name.startswith("cuda") or torch.cuda.is_available()
    speeds = {"cuda": 1}["cuda"]
    class Backend(enum.Enum):
        CUDA = "cuda"
    '''
    assert found(tmp_path, "model.py", source) == []


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "requirements.txt",
            "# cupy-cuda12x\ntorch==2.3.0+cu121\nonnxruntime-gpu\ntritonclient",
            ["2 wheel", "3 wheel"],
        ),
        ("requirements-gpu.txt", "tensorrt==10.0\nnumpy  # not tensorrt", ["1 tensorrt"]),
        (
            "pyproject.toml",
            '[project]\ndependencies = ["triton"]\n[project.optional-dependencies]\ngpu = ["cupy-cuda12x"]',
            ["2 triton", "4 cupy?", "4 wheel?"],
        ),
        ("setup.py", "setup(install_requires=['onnxruntime-gpu'])", ["1 wheel"]),
        (
            "Dockerfile",
            "# FROM nvidia/cuda\nFROM nvcr.io/nvidia/pytorch:24.01\nRUN pip install \\\n  tensorrt",
            ["2 base-image", "4 tensorrt"],
        ),
        ("compose.yaml", "image: python:3.12\nruntime: nvidia", ["2 container-runtime"]),
        (
            "Makefile",
            "CFLAGS = -march=native\nifdef USE_CUDA\nLIBS = -lcublas\nendif",
            ["1 cpu-flag", "3 cublas?"],
        ),
        ("CMakeLists.txt", "if(NOT WITH_CUDA)\nelse()\nenable_language(CUDA)\nendif()", ["3 nvcc?"]),
        (
            "add.cu",
            "/* __global__\n */\n#include <cudnn.h>\n__global__ void add() {}",
            ["3 cudnn", "4 cuda-kernel"],
        ),
        ("Dockerfile", "FROM pytorch/pytorch:2.1.0-cuda12.1-cudnn8-runtime", ["1 base-image"]),
        ("run.yaml", "device: cuda:0\n# device: cuda\ndist_backend: 'nccl'", ["1 cuda-device", "3 nccl"]),
        ("setup.py", "setup(description='needs no triton',\n extras_require={'x': ['cupy']})", ["2 cupy?"]),
        ("requirements.txt", "tensorrt_cu12", ["1 tensorrt", "1 wheel"]),
        ("env.yml", "dependencies:\n - cudnn=8", ["2 cudnn"]),
        ("config.json", '{"device": "cuda:0", "name": "cuda"}', ["1 cuda-device"]),
        ("config.toml", 'rustflags = ["-C", "target-cpu=native"]', ["1 cpu-flag"]),
        ("CMakeLists.txt", "target_link_libraries(app cudnn nvinfer)", ["1 cudnn", "1 tensorrt"]),
        ("build.sh", "$CC -arch=native\n$CC --gpu-architecture=sm_80", ["1 gpu-flag", "2 gpu-flag"]),
        ("a.cpp", '#include "thrust/sort.h"\nputs("call cudaMalloc(x) first");', ["1 cuda-api"]),
        ("model.engine", "ftrt", ["1 tensorrt"]),
        ("predict", "#!/usr/bin/env python3\nx.cuda()", ["2 cuda-device"]),
        ("helper.cu", "int helper();", ["1 cuda-kernel"]),
        (
            "a.cpp",
            "#ifdef USE_CUDA\ncublasSgemm(a);\n#endif\nncclAllReduce(a); // cudaFree(a)",
            ["2 cublas?", "4 nccl"],
        ),
    ],
)
def test_files_that_are_not_python(tmp_path, name, text, expected):
    assert found(tmp_path, name, text) == expected


def test_a_notebook_is_scanned_cell_by_cell_past_magics_and_broken_cells(tmp_path):
    sources = [
        "!pip install cupy-cuda12x\nimport torch as t",
        "def (",
        "%%time\nt.cuda.synchronize()\n%time x.cuda()",
    ]
    cells = [{"cell_type": "markdown", "source": "model.cuda()"}]
    cells += [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    (tmp_path / "study.ipynb").write_text(json.dumps({"cells": cells}))
    result = scan(tmp_path)
    places = [(each.cell, each.line, each.kind) for each in result.findings]
    assert places == [(2, 1, "cupy"), (2, 1, "wheel"), (4, 2, "cuda-device"), (4, 3, "cuda-device")]
    assert [problem.message[:6] for problem in result.problems] == ["Cell 3"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "requirements.txt").write_bytes("# café\r\ntorch==2.3+cu121\r\n".encode(encoding))
    assert [(each.line, each.text) for each in scan(tmp_path).findings] == [(2, "torch==2.3+cu121")]


def test_environments_are_left_out(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "pyvenv.cfg").touch()
    (tmp_path / "env" / "library.py").write_text("import cupy")
    assert scan(tmp_path).files == 0


def test_an_unparsable_file_is_named_and_the_rest_is_kept(tmp_path):
    (tmp_path / "old.py").write_text("\nprint 'hello'")
    (tmp_path / "deep.py").write_text("x = " + "1 + " * 20_000 + "1")
    (tmp_path / "train.py").write_text("init_process_group('nccl')")
    result = json.loads(clinfer("scan", tmp_path, "--json").stdout)
    assert [problem["file"] for problem in result["problems"]] == ["deep.py", "old.py"]
    assert "line 2 is not valid Python" in result["problems"][1]["message"]
    assert [(each["opencl"], each["hip"]) for each in result["findings"]] == [("none", "RCCL")]


def test_a_file_for_another_python_is_scanned_around_the_lines_that_do_not_parse(tmp_path):
    (tmp_path / "old.py").write_text("def move(x):\n    print 'x.cuda()'\n    if x <> 1:\n        x.cuda()")
    result = scan(tmp_path)
    assert [(each.line, each.kind) for each in result.findings] == [(4, "cuda-device")]
    assert len(result.problems) == 2


def test_a_missing_path_is_refused(tmp_path):
    with pytest.raises(ClinferError, match="no file or folder"):
        scan(tmp_path / "missing")


@pytest.mark.parametrize(
    ("name", "line", "quoted"),
    [
        ("requirements.txt", "-i https://me:p@s/s#1@host/whl/cu121", "-i https://***@host/whl/cu121"),
        ("requirements.txt", f"-i https://aws:{'s' * 900}@host/whl/cu121", "-i https://***@host/whl/cu121"),
        ("requirements.txt", "-f https://host/whl/cu121?sig=a&b=c", "-f https://host/whl/cu121?***"),
        ("requirements.txt", "-i https://host/t/ab-0123456789/whl/cu121", "-i https://host/t/***/whl/cu121"),
        ("run.sh", "docker run -e HF_TOKEN=abc --gpus all app", "docker run -e HF_TOKEN=*** --gpus all app"),
        ("run.sh", "docker run --gpus all app --api-key abc", "docker run --gpus all app --api-key ***"),
        ("run.sh", "docker login -p abc && nvcc a.cu", "docker login -p *** && nvcc a.cu"),
        ("run.sh", "curl -u me:abc host/a.cu | nvcc", "curl -u *** host/a.cu | nvcc"),
        ("run.sh", "sshpass -pabc scp a b && nvcc -pg a.cu", "sshpass -p*** scp a b && nvcc -pg a.cu"),
        ("a.yaml", "model: {password: a b, device: cuda}", "model: {password: ***, device: cuda}"),
        ("config.json", '{"apiKey": "abc", "device": "cuda"}', '{"apiKey": ***, "device": "cuda"}'),
        ("a.py", "load('net', token='abc').cuda()", "load('net', token=***).cuda()"),
        ("a.py", "Client('sk-0123456789', device='cuda:0')", "Client(***, device='cuda:0')"),
        ("a.py", "tokens = key = tokenizer(text).cuda()", None),
        ("a.py", "open_session(providers=['CUDAExecutionProvider'])", None),
        ("a.cpp", '#include "NvInferRuntime.h"', None),
        ("requirements.txt", "-i https://download.pytorch.org/whl/nightly/cu121", None),
    ],
)
def test_a_quoted_line_keeps_its_tie_and_loses_its_secrets(tmp_path, name, line, quoted):
    (tmp_path / name).write_text(line)
    assert {finding.text for finding in scan(tmp_path).findings} == {quoted or line}
