import sys
from typing import Annotated

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json
from clinfer.readable import printable


def command(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(help="What to answer, or with --raw what to continue.")],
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
    """Stream text from a language model that was exported with past keys and values."""
    from clinfer.generation import Sampling, TextModel

    sampling = Sampling(temperature, top_p, seed)
    writer = TextModel(model, tokenizer=tokenizer, device=device, precision=precision, fallback=fallback)
    completion = writer.complete(prompt, max_tokens=max_tokens, chat=not raw, sampling=sampling)
    if as_json:
        text = "".join(completion)
        fields = ("tokens", "prompt_tokens", "ended", "first_token_seconds", "tokens_per_second")
        print_json({"text": text, **{name: getattr(completion, name) for name in fields}})
        return
    for piece in completion:
        print("\t".join(map(printable, piece.split("\t"))), end="", flush=True)
    print()
    summary = f"{len(completion.tokens)} tokens, the first after {completion.first_token_seconds:.2f} s"
    rate = f", then {completion.tokens_per_second:.1f} a second" if completion.tokens_per_second else ""
    print(summary + rate, file=sys.stderr)
