"""A model's inputs for the commands: read from .npy and .npz files, or made up."""

import math
import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from clinfer.errors import ClinferError
from clinfer.readable import size_text
from clinfer.runtime.description import Port
from clinfer.runtime.plan import dtype_named

if TYPE_CHECKING:
    from clinfer.compiler.graph import linked

MAX_BYTES = 8 << 30  # of one input

_IMAGE = (1, 3, 224, 224)
_LENGTH = 128
_PASSING_ON = (
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class Given:
    """An array from a file. `name` is empty where the file doesn't say which input it is for."""

    path: Path
    name: str
    array: np.ndarray


@dataclass(frozen=True)
class Feeds:
    arrays: dict[str, np.ndarray]
    made_up: tuple[str, ...]


def name_and_path(argument: str | os.PathLike[str]) -> tuple[str, Path]:
    """Of FILE.npz, FILE.npy or NAME=FILE.npy."""
    text = os.fspath(argument)
    name, _, rest = ("", "", text) if os.path.exists(text) or "=" not in text else text.partition("=")
    return name, Path(rest).expanduser()


def read_inputs(texts: Sequence[str | os.PathLike[str]]) -> list[Given]:
    given = []
    for name, path in map(name_and_path, texts):
        arrays = _read_file(path)
        if name and len(arrays) != 1:
            raise ClinferError(f"'{path}' holds {len(arrays)} arrays, so give it without '{name}='.")
        given += [Given(path, name or stored, array) for stored, array in arrays.items()]
    return given


def _read_file(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            start = file.read(64)
            file.seek(0)
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                return {"": _read_array(file, path)}
            if start.startswith(b"PK"):
                return _read_archive(file, path)
    except OSError as error:
        raise ClinferError(f"Can't read '{path}': {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise ClinferError(f"'{path}' is cut short or damaged ({error}). Save or copy it again.") from None
    if b"git-lfs" in start:
        raise ClinferError(f"'{path}' is a Git LFS pointer. Fetch the real file with: git lfs pull")
    problem = "is not an .npy or .npz file" if start else "is empty"
    raise ClinferError(f"'{path}' {problem}. Save the inputs with numpy.save or numpy.savez.")


def _read_archive(file: IO[bytes], path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        # A Mac that zips files adds a shadow of each.
        names = [name for name in archive.namelist() if name.endswith(".npy") and "__MACOSX/" not in name]
        if not names:
            raise ClinferError(f"'{path}' holds no arrays. Save the inputs with numpy.savez.")
        return {name.removesuffix(".npy"): _read_array(archive.open(name), path) for name in names}


def _read_array(file: IO[bytes], path: Path) -> np.ndarray:
    npy = np.lib.format
    with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ClinferError(f"'{path}' holds pickled Python objects. Save plain arrays with numpy.savez.")
        _check_size(shape, dtype, f"An array in '{path}'")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _check_size(shape: Sequence[int], dtype: np.dtype, what: str) -> None:
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > MAX_BYTES:
        raise ClinferError(f"{what} has the shape {list(shape)}, past the limit of {size_text(MAX_BYTES)}.")


def complete_inputs(
    ports: Sequence[Port],
    given: Sequence[Given],
    sizes: Mapping[str, int],
    model: Callable[[], "linked.Model"],
) -> Feeds:
    """The given arrays, and made-up ones for the other inputs. `sizes` are values for named open sizes."""
    arrays, known = given_inputs(ports, given, sizes)
    missing = [port for port in ports if port.name not in arrays and not port.type.startswith("optional")]
    shapes = [_shape_of(port, known) for port in missing]
    for port, shape in zip(missing, shapes, strict=True):
        arrays[port.name] = _make_up(port, shape, model)
    return Feeds(arrays, tuple(port.name for port in missing))


def given_inputs(
    ports: Sequence[Port], given: Sequence[Given], sizes: Mapping[str, int]
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The given arrays by their inputs' names, and all the open sizes that are known."""
    arrays = _match(ports, given)
    open_sizes = [size for port in ports for size in port.shape or () if isinstance(size, str)]
    for name in sizes:
        if name not in open_sizes:
            raise ClinferError(
                f"The model has no open size named {name!r}. Its open sizes are {sorted(set(open_sizes))}."
            )
    known = dict(sizes)
    for port in (port for port in ports if port.name in arrays):
        for axis, size in zip(port.shape or (), arrays[port.name].shape, strict=False):
            if isinstance(axis, str) and axis != "?":
                if sizes.get(axis, size) != size:
                    raise ClinferError(f"The file for {port.name!r} makes {axis} {size}, not {sizes[axis]}.")
                known[axis] = size
    return arrays, known


def _match(ports: Sequence[Port], given: Sequence[Given]) -> dict[str, np.ndarray]:
    by_name, arrays = {port.name: port for port in ports}, {}
    for item in given:
        name = item.name or item.path.stem
        if name not in by_name and len(ports) == 1 and item.name in ("", "arr_0"):
            name = ports[0].name
        if name not in by_name:
            problem = f"The model has no input {name!r}, which '{item.path}' is given for."
            raise ClinferError(f"{problem} Its inputs are {list(by_name)}. Name one as NAME=FILE.npy.")
        if name in arrays:
            raise ClinferError(f"Input {name!r} is given twice, the second time by '{item.path}'.")
        arrays[name] = _as_declared(item.array, by_name[name])
    return arrays


def _as_declared(array: np.ndarray, port: Port) -> np.ndarray:
    """numpy saves strings at a fixed width, and types that it lacks, such as bfloat16, as raw bytes."""
    dtype = dtype_named(port.dtype)
    if array.dtype.kind == "U" and dtype.hasobject:
        return array.astype(object)
    raw = array.dtype.kind == dtype.kind == "V" and array.itemsize == dtype.itemsize
    return array.view(dtype) if raw else array.astype(array.dtype.newbyteorder("="), copy=False)


def usual_size(axis: int, rank: int) -> int:
    return _IMAGE[axis] if rank == len(_IMAGE) else _LENGTH if axis else 1


def _shape_of(port: Port, known: dict[str, int]) -> tuple[int, ...]:
    if port.shape is None or port.dtype == "object":
        lack = f"is a {port.type}" if port.dtype == "object" else "has no declared shape"
        raise ClinferError(f"Input {port.name!r} {lack}, so it can't be made up. Give it in a file.")
    shape = []
    for axis, size in enumerate(port.shape):
        usual = usual_size(axis, len(port.shape))
        if isinstance(size, str) and size not in ("", "?"):
            usual = known.setdefault(size, usual)
        shape.append(size if isinstance(size, int) else usual)
    _check_size(shape, dtype_named(port.dtype), f"Input {port.name!r}")
    return tuple(shape)


def _make_up(port: Port, shape: tuple[int, ...], model: Callable[[], "linked.Model"]) -> np.ndarray:
    """Fractions suit pixels, roots and logarithms. Ones suit masks, lengths and divisors."""
    dtype, random = dtype_named(port.dtype), np.random.default_rng(zlib.crc32(port.name.encode()))
    if dtype.kind == "b":
        return np.ones(shape, bool)
    if "int" not in dtype.name:
        return np.asarray(random.random(shape, np.float32), dtype)
    declared = next(value for value in model().graph.inputs if value.name == port.name)
    rows = min(table_rows(declared), default=256 if dtype.name.endswith("int8") else 0)
    if not rows or dtype.kind not in "iu":
        return np.ones(shape, dtype)
    return np.asarray(random.integers(0, min(rows, np.iinfo(dtype).max + 1), shape, dtype))


def table_rows(indices: "linked.Value") -> list[int]:
    """The length of each axis that these integers index."""
    found, waiting = [], [indices]
    while waiting:
        for node, position in waiting.pop().uses:
            if node.op_type in _PASSING_ON and position == 0:
                waiting.append(node.outputs[0])
            elif node.op_type in ("Gather", "GatherElements") and position == 1:
                table, axis = node.inputs[0], node.get("axis", 0)
                shape = table.shape if table is not None else None
                rows = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else 1
                found.append(rows if isinstance(rows, int) else 1)
    return found
