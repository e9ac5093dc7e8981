import itertools

import pytest

from tests.compiler.ops.models import Engine

# ONNX's node tests have fixed sizes and fp32 in both families. Only products are judged otherwise in fp16.
_QUICK = {("cpu", "open", "fp32"), ("portable", "open", "fp16")}


def _settings():
    families = "cpu", "portable", "nvidia"
    for setting in itertools.product(families, ("fixed", "open"), ("fp32", "fp16")):
        mark = pytest.mark.nvidia if "nvidia" in setting else () if setting in _QUICK else pytest.mark.slow
        yield pytest.param(setting, marks=mark, id="-".join(setting))


@pytest.fixture(params=[pytest.param(None, id="numpy"), *_settings()])
def engine(request):
    """None for numpy over the primitives, and then each kernel family, kind of size and precision."""
    if request.param is None:
        return None
    family, sizes, precision = request.param
    return Engine(request.getfixturevalue(f"{family}_device"), sizes == "open", precision)
