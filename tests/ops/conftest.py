import pytest


@pytest.fixture(
    params=[
        "numpy",
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("portable", marks=pytest.mark.slow),
        pytest.param("nvidia", marks=pytest.mark.nvidia),
    ]
)
def engine(request):
    """What an operator means is checked without a device, which is quick, and in slow runs on each family."""
    return None if request.param == "numpy" else request.getfixturevalue(f"{request.param}_device")
