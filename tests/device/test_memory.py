import numpy as np
import pyopencl as cl
import pytest

import clinfer
from clinfer.device.context import open_context
from clinfer.device.kernel import Kernel
from clinfer.device.memory import Memory
from clinfer.device.transfer import Link
from clinfer.runtime.serialisation import page_aligned
from tests.compiler.graph.models import parse


def is_wrapped(allocation):
    return bool(allocation.buffer.flags & cl.mem_flags.USE_HOST_PTR)


@pytest.mark.parametrize("offset", [0, 16])
def test_memory_is_copied_unless_it_is_aligned_as_the_device_asks(cpu_device, offset):
    context, contents = open_context(cpu_device), page_aligned(8192)[offset:]
    contents[:] = np.arange(contents.size) % 251
    allocation = Memory(context, cpu_device.capabilities).allocate(contents.size, "It", contents, wrap=True)
    assert is_wrapped(allocation) == (offset == 0)
    found = np.empty_like(contents)
    cl.enqueue_copy(context.queue, found, allocation.buffer)
    np.testing.assert_array_equal(found, contents)


@pytest.mark.parametrize("width", [8, 128, 1024])
def test_a_warm_plans_weights_are_used_in_place_and_start_on_a_page(cpu_device, width):
    text = f"g (float[2,{width}] x) => (float[2,{width}] y) {{ y = MatMul(x, w) }}"
    model, given = parse(text, w=3 * np.eye(width, dtype=np.float32)), np.ones((2, width), np.float32)
    clinfer.InferenceSession(model, device=cpu_device)
    session = clinfer.InferenceSession(model, device=cpu_device)
    (weights,) = session._engine.loader.loaded()[0].shared.constants
    assert is_wrapped(weights)
    assert weights.buffer.hostbuf.ctypes.data % 4096 == 0
    np.testing.assert_array_equal(session.run(None, {"x": given}), [3 * given])


def test_an_image_shows_a_buffers_own_memory_and_takes_none(cpu_device):
    link = Link(Memory(open_context(cpu_device), cpu_device.capabilities))
    words = page_aligned(4096).view(np.uint32)
    words[:] = np.arange(words.size)
    weights = link.memory.allocate(words.nbytes, "It", words, wrap=True)
    result = link.empty(words.shape, words.dtype)
    used = link.memory.used
    source = """__kernel void copy(__read_only image1d_buffer_t weights, __global uint4* result) {
        result[get_global_id(0)] = read_imageui(weights, (int)get_global_id(0)); }"""
    Kernel(link, source, "copy").launch(words.size // 4, weights.as_image(link.context), result)
    np.testing.assert_array_equal(result.numpy(), words)
    assert link.memory.used == used
