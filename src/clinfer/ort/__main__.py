"""Run an unchanged program, child processes included, with its ONNX Runtime sessions on OpenCL."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

from clinfer.errors import ClinferError
from clinfer.ort.rules import CHOICES, VARIABLE, Rule, encode_rules, parse_rule

_HELP = {
    "device": "auto, gpu, cpu, an index, or part of a device or platform name",
    "precision": "fp32 or fp16",
    "fallback": "for nodes that the device can't run: warn, error or allow",
    "engine": "auto (sessions that ask only for the CPU), clinfer (all), onnxruntime (none), "
    "or fastest (time both on the first input)",
}


def _environment(rules: list[Rule]) -> dict[str, str]:
    """Python imports `sitecustomize` from its path as it starts, in every process that inherits this."""
    search = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search)), VARIABLE: encode_rules(rules)}


def _command_line(words: list[str]) -> list[str]:
    if words[0].endswith(".py") and os.path.isfile(words[0]):
        return [sys.executable, *words]
    # This Python's own programs come first, as if its environment were active.
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    program = shutil.which(words[0], path=search)
    if program is None:
        raise ClinferError(f"There is no program or Python script '{words[0]}'.")
    return [program, *words[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m clinfer.ort",
        description=__doc__,
        epilog="Each option may be repeated. MODEL is a pattern for a file's name or path, such as '*det*'.",
    )
    for setting in CHOICES:
        parser.add_argument(
            f"--{setting}", action="append", default=[], metavar="[MODEL=]VALUE", help=_HELP[setting]
        )
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="a program or a .py file, and its arguments"
    )
    arguments = parser.parse_args()
    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not words:
        parser.error("name a command to run")
    try:
        rules = [parse_rule(setting, text) for setting in CHOICES for text in getattr(arguments, setting)]
        _check_devices(rules)
        command = _command_line(words)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
        # The program takes this process over, so signals and the exit status are its own.
        os.execve(command[0], command, _environment(rules))
    except (ClinferError, OSError) as error:
        sys.exit(f"clinfer.ort: {error}")


def _check_devices(rules: list[Rule]) -> None:
    """A mistyped device should stop us now, not send every model to ONNX Runtime later."""
    from clinfer.device.discovery import select_device

    for name in {value for _, setting, value in rules if setting == "device"} - {"auto"}:
        select_device(name)


if __name__ == "__main__":
    main()
