"""The errors and warnings that users see."""

import importlib
from types import ModuleType


class ClinferError(Exception):
    """Something the user can mend. The message names the input, node or file, and what to do."""


class UnsupportedError(ClinferError):
    """A valid model uses something that can't run on the device."""


class ClinferWarning(UserWarning):
    """The work goes on, but not in the way the user may expect."""


def install_extra(extra: str) -> str:
    """clinfer is on no index, so its name alone would not do."""
    return f"pip install '.[{extra}]'  # in clinfer's source folder"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ClinferError(
            f"This needs the package '{package}' ({error}). Install it with: {install_extra(extra)}"
        ) from error
