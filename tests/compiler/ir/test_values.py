import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.values import as_value


def test_threads_that_make_equal_values_at_once_get_one_whole_object():
    size = sizes.symbol("shared")

    def make(_):
        made = [as_value(size // number).cast(np.float32) * float(number) for number in range(2, 3000)]
        assert all(value.symbols for value in made)
        return made

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(make, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert all(len(set(map(id, alike))) == 1 for alike in zip(*results, strict=True))
