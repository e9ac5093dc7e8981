import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.tensor import constant
from clinfer.compiler.ir.values import as_value, lookup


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


def test_one_collection_frees_every_layer_of_an_expression():
    """Each lookup is in a cycle with its own expression."""
    index, sources = 0, [constant(np.arange(99, dtype=np.int32)) for _ in range(5)]
    held = weakref.ref(sources[0])
    while sources:
        index = lookup(sources.pop(0).load([index]), 99)
    del index
    gc.collect()
    assert held() is None
