import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from clinfer import progress
from clinfer.cli import options
from clinfer.cli.printing import print_json
from clinfer.errors import ClinferError, import_extra
from clinfer.outputs import check_outputs, write_json, write_text

_TITLE = "Where the time goes"
# As with `python`, whatever follows the script belongs to the script.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    context: typer.Context,
    program: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SCRIPT [ARGS]...", help="A script with its arguments, or a cProfile or py-spy file."
        ),
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    pid: Annotated[int | None, typer.Option(help="Attach to a running Python process instead.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Stop after this long. Ctrl-C stops too.")] = None,
    load: Annotated[
        str | None, typer.Option(metavar="URL", help="Send it requests, one after another.")
    ] = None,
    load_body: Annotated[Path | None, typer.Option(help="POST this file instead of a GET.")] = None,
    sampler: Annotated[
        str, typer.Option(help="py-spy, in-process, or auto: in-process, with py-spy if needed.")
    ] = "auto",
    rate: Annotated[int | None, typer.Option(help="Samples a second; for a raw file, its own rate.")] = None,
    python: Annotated[str | None, typer.Option(help="Run the program with this Python.")] = None,
    device: options.Device = "auto",
    offload: Annotated[bool, typer.Option(help="Measure the device, and any ONNX model on it.")] = True,
    output: options.ForAdvice = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Split a program's time into numeric work, interpreter and IO, and say whether a device would help.

    Options come before the script. Exits with 1 if the program failed.
    """
    from clinfer.assess import profile as profiler
    from clinfer.assess.profile.blocks import profile_blocks
    from clinfer.assess.profile.files import is_recording
    from clinfer.assess.profile.launch import concluding_when_terminated
    from clinfer.assess.profile.result import PROFILE
    from clinfer.assess.report import page_kind, render_page
    from clinfer.cli.blocks import print_blocks

    if (pid is None) == (not program):
        raise ClinferError("Give one thing to profile: a script, -m MODULE, --pid PID, or a saved profile.")
    if load_body and not load:
        raise ClinferError("--load-body needs --load URL.")
    named = [name for argument in program or () for name in (argument, argument.partition("=")[2])]
    check_outputs(
        {"--output": (output, PROFILE.kind), "--html": (html, page_kind(_TITLE))}, [*named, load_body]
    )
    if html:
        import_extra("matplotlib", "assess")
    target, body = device if offload else None, load_body.read_bytes() if load_body else None
    progress.show_without_terminal = True
    context.with_resource(concluding_when_terminated())
    if not program:
        assert pid is not None
        result = profiler.profile_process(
            pid, seconds=seconds, load=load, load_body=body, rate=rate, device=target
        )
    elif not module and is_recording(Path(program[0])):
        as_json = as_json or program[1:] == ["--json"]
        if program[1:] not in ([], ["--json"]):
            raise ClinferError(
                f"Options come before the file: clinfer profile {' '.join(program[1:])} {program[0]}"
            )
        result = profiler.profile_file(program[0], rate=rate, device=target)
    else:
        if program[1:][-1:] == ["--json"] and not (as_json or module or _takes_json(Path(program[0]))):
            program, as_json = program[:-1], True
        given = {"--json": as_json, "--seconds": seconds, "--load": load, "--html": html}
        for name in (argument.partition("=")[0] for argument in program):
            if name in given and not given[name]:
                print(
                    f"note: {name} follows the script, so it goes to it. Ours comes before.", file=sys.stderr
                )
        result = profiler.profile_program(
            ["-m", *program] if module else program,
            seconds=seconds,
            load=load,
            load_body=body,
            sampler=sampler,
            rate=rate,
            device=target,
            python=python or sys.executable,
            stdout_to_stderr=as_json,
        )

    document = dataclasses.asdict(result)
    if output:
        write_json(output, PROFILE.kind, document)
    if html:
        page = render_page(_TITLE, profile_blocks(result, for_page=True), subtitle=" ".join(result.command))
        write_text(html, page_kind(_TITLE), page)
    if as_json:
        print_json(document)
        if result.verdict is None:
            print(f"note: {result.reason}", file=sys.stderr)
    else:
        print_blocks(profile_blocks(result, for_page=False))
    if result.ending == "crashed":
        raise ClinferError(result.notes[0])


def _takes_json(script: Path) -> bool:
    return not script.is_file() or b"--json" in script.read_bytes()
