from multiprocessing.connection import Pipe

import numpy as np
import pytest

from clinfer.channel import Channel, open_store
from clinfer.tools.tensors import DTYPES, pack, unpack


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_packed_tensors_cross_a_channel_whole(dtype):
    table = (np.arange(60_000).reshape(200, 300) % 7).astype(dtype)
    sent = {"large": table, "strided": table[:9:2, :5].T, "empty": table[:0], "scalar": table[1, 2, ...]}
    (ours, theirs), store = Pipe(), open_store()
    sender = Channel(ours, store)
    sender.send(pack(sent))
    received = unpack(Channel(theirs, store).receive())
    sender.close()
    theirs.close()
    assert list(received) == list(sent)
    for name, array in sent.items():
        np.testing.assert_array_equal(received[name], array, strict=True)
