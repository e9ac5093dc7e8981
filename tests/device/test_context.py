import pyopencl as cl
import pytest

from clinfer import ClinferError
from clinfer.device.context import open_context, queue_hints
from clinfer.device.discovery import Device
from tests.device.rig import add_on, listing, run_python

IN_A_FORKED_CHILD = """
import os, signal
from clinfer import ClinferError
from clinfer.device.discovery import devices
from tests.device.rig import add_on
{parent}
if os.fork() == 0:
    signal.alarm(200)
    try:
        print(add_on("pocl"), flush=True)
    except ClinferError as error:
        print(error, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""


def test_every_record_of_a_device_shares_its_context(cpu_device, gpu_family_device):
    context = open_context(cpu_device)
    assert open_context(gpu_family_device) is context
    assert context.queue.properties == 0


def test_only_an_intel_gpu_that_takes_hints_is_throttled():
    name, hints = "Intel(R) UHD Graphics 630", "cl_khr_throttle_hints"
    assert queue_hints(listing(name, extensions=hints)) == [0x1097, 4]
    assert not queue_hints(listing(name))
    assert not queue_hints(listing("Mali-G610", extensions=hints))


def test_a_child_forked_before_any_device_was_opened_works(pocl_device):
    assert run_python(IN_A_FORKED_CHILD.format(parent="import pyopencl; devices()")) == "42"


@pytest.mark.parametrize("parent", ["add_on('pocl')", "import pyopencl; pyopencl.get_platforms()"])
def test_a_child_forked_after_a_driver_was_loaded_is_told_what_to_do(pocl_device, parent):
    assert "get_context('spawn')" in run_python(IN_A_FORKED_CHILD.format(parent=parent))


def test_a_caller_can_hand_in_their_own_queue(cpu_device):
    own_context = cl.Context([cpu_device.handle])
    queue = cl.CommandQueue(own_context)
    device = Device.from_queue(queue)
    del own_context
    context = open_context(device)
    assert (context.queue, context.cl) == (queue, queue.context)
    assert open_context(Device.from_queue(queue)) is context
    assert device.fingerprint == cpu_device.fingerprint
    assert add_on(device) == 42


def test_an_out_of_order_queue_is_refused(cpu_device):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    with pytest.raises(ClinferError, match="in-order"):
        Device.from_queue(cl.CommandQueue(cl.Context([cpu_device.handle]), properties=unordered))
