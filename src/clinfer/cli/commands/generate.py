import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json
from clinfer.errors import ClinferError
from clinfer.readable import printable

if TYPE_CHECKING:
    from clinfer.generation.text import Completion

_FIELDS = ("tokens", "prompt_tokens", "ended", "first_token_seconds", "tokens_per_second")


def command(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="What to answer, or with --raw what to continue. Without it, chat.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message to open the conversation.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="End an answer before this text. Repeatable.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="Stop after this many tokens.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="Draw among the likeliest tokens that have this share.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Make the draws repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Don't use the model's chat template.")] = False,
    tokenizer: Annotated[
        str | None,
        typer.Option(help="A folder or hf://owner/repo with tokenizer.json. Default: the model's."),
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    fallback: options.Fallback = "warn",
    as_json: options.Json = False,
) -> None:
    """Stream text from a language model, or chat with it."""
    from clinfer.generation import Sampling, TextModel

    if raw and (prompt is None or system is not None):
        raise ClinferError("--raw continues a prompt: give one, and no --system.")
    sampling = Sampling(temperature, top_p, seed)
    writer = TextModel(model, tokenizer=tokenizer, device=device, precision=precision, fallback=fallback)
    complete = functools.partial(
        writer.complete, max_tokens=max_tokens, chat=not raw, sampling=sampling, stop=stop or ()
    )
    opening = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        messages = _chat(complete, opening, shown=not as_json)
        if as_json:
            print_json({"messages": messages})
        return
    completion = complete([*opening, {"role": "user", "content": prompt}] if opening else prompt)
    if as_json:
        text = "".join(completion)
        print_json({"text": text, **{name: getattr(completion, name) for name in _FIELDS}})
        return
    for piece in completion:
        _show(piece)
    print()
    summary = f"{len(completion.tokens)} tokens, the first after {completion.first_token_seconds:.2f} s"
    rate = f", then {completion.tokens_per_second:.1f} a second" if completion.tokens_per_second else ""
    print(summary + rate, file=sys.stderr)


def _chat(
    complete: Callable[..., "Completion"], opening: list[dict[str, str]], *, shown: bool
) -> list[dict[str, str]]:
    """Gives the whole conversation. Its oldest turns leave the model's view once the context is full."""
    from clinfer.generation.scheduler import PromptTooLong

    turns: list[dict[str, str]] = []
    first = 0
    for line in _lines(editable=shown):
        question, answer = {"role": "user", "content": line}, ""
        for start in range(first, len(turns) + 1, 2):
            with contextlib.suppress(PromptTooLong):
                completion = complete([*opening, *turns[start:], question])
                break
        else:
            print("note: That message is too long for the model's context.", file=sys.stderr)
            continue
        if start > first:
            print("note: The context is full, so the model forgets the oldest turns.", file=sys.stderr)
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(completion):
            for piece in completion:
                answer += piece
                if shown:
                    _show(piece)
        if shown:
            print(flush=True)
        turns, first = [*turns, question, {"role": "assistant", "content": answer}], start
    return opening + turns


def _lines(*, editable: bool) -> Iterator[str]:
    is_typed = editable and sys.stdin.isatty()
    if is_typed:
        print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives `input` editing and a history
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> " if is_typed else "").strip():
                yield line
    if is_typed:
        print()


def _show(piece: str) -> None:
    print("\t".join(map(printable, piece.split("\t"))), end="", flush=True)
