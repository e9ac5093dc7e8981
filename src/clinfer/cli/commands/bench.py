"""`clinfer bench`"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json, print_text
from clinfer.errors import ClinferError, import_extra
from clinfer.outputs import check_outputs, write_json, write_text


def command(
    context: typer.Context,
    model: options.Model,
    against: Annotated[
        list[str] | None,
        typer.Option(
            help="Another side: onnxruntime[:PROVIDER], openvino[:DEVICE], clinfer:DEVICE, "
            "torch:FILE.py:FUNCTION or a server's URL, each with an optional @fp16. Repeatable."
        ),
    ] = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    shape: options.Shapes = None,
    rate: Annotated[float | None, typer.Option(help="Poisson arrivals, in requests a second.")] = None,
    concurrency: Annotated[int | None, typer.Option(help="Clients that send back to back.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Replay this CSV or JSON lines file.")] = None,
    seconds: Annotated[
        float | None, typer.Option(help="The load's length for each side. [default: 10]")
    ] = None,
    inputs: Annotated[
        list[Path] | None, typer.Option(help="Real samples: .npz or .npy, or a folder of them. Repeatable.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(help="Tokens that a request generates. [default: 16]")] = None,
    seed: Annotated[int | None, typer.Option(help="For arrivals and made-up inputs. [default: 0]")] = None,
    workload: Annotated[Path | None, typer.Option(help="Run a saved workload.")] = None,
    save_workload: Annotated[
        Path | None, typer.Option(help="Save the arrivals and inputs to one file.")
    ] = None,
    rounds: Annotated[int, typer.Option(help="How often the sides take turns.")] = 3,
    slo_ms: Annotated[float | None, typer.Option(help="Find the highest rate that holds this p95.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="The relative error allowed in outputs.")] = None,
    price_per_hour: Annotated[
        list[str] | None,
        typer.Option(help="A machine's price: 2.50 for all sides, or SIDE=2.50. Repeatable."),
    ] = None,
    monthly_requests: Annotated[float | None, typer.Option(help="The volume, for the monthly cost.")] = None,
    monthly_revenue: Annotated[float | None, typer.Option(help="For the change in gross margin.")] = None,
    causes: Annotated[bool, typer.Option(help="Profile the kernels and run the doctor.")] = True,
    token: Annotated[
        str | None, typer.Option(envvar="CLINFER_BENCH_TOKEN", help="A bearer token for servers.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the JSON record here.")] = None,
    html: options.Html = None,
    as_json: options.Json = False,
) -> None:
    """Compare ways to run a model under the same load, and price them."""
    from clinfer.assess import report
    from clinfer.assess.bench import BenchOptions, bench, pages, read_model
    from clinfer.assess.bench import workload as workloads
    from clinfer.assess.bench.record import RECORD
    from clinfer.cli.blocks import print_blocks

    given = options.fields_given(context, BenchOptions)
    given |= {"precision": precision or "fp32", "against": against or ()}
    prices = dict(map(_parse_price, price_per_hour or ()))
    settings = BenchOptions(**given, shapes=options.parse_shapes(shape), prices=prices)
    page = report.page_kind(pages.TITLE)
    check_outputs(
        {
            "--output": (output, RECORD.kind),
            "--html": (html, page),
            "--save-workload": (save_workload, workloads.WORKLOAD),
        },
        [model, trace, workload, *(inputs or ())],
    )
    if html:
        import_extra("matplotlib", "assess")
    facts = read_model(model)
    asked: dict[str, Any] = {"rate": rate, "concurrency": concurrency, "trace": trace, "seconds": seconds}
    asked |= {"inputs": inputs or None, "tokens": tokens, "seed": seed}
    asked = {name: value for name, value in asked.items() if value is not None}
    if workload is None:
        load = workloads.make_workload(facts, shapes=settings.shapes, **asked)
    elif asked:
        raise ClinferError("--workload holds the load and the inputs, so it takes no other option for them.")
    else:
        load = workloads.load_workload(workload, facts)
    if save_workload:
        workloads.save_workload(load, save_workload)
    record = bench(facts, load, settings, lambda step: print_text(step, file=sys.stderr))
    title, subtitle = pages.record_title(record)
    if output:
        write_json(output, RECORD.kind, record)
    if html:
        write_text(html, page, report.render_page(title, pages.record_blocks(record), subtitle=subtitle))
    if as_json:
        print_json(record)
    else:
        print_text(f"\n{title}\n{subtitle}\n")
        print_blocks(pages.record_blocks(record))
    if record["sides"][0]["status"] != "ok":
        raise typer.Exit(1)


def _parse_price(text: str) -> tuple[str | None, float]:
    side, _, amount = text.rpartition("=")
    try:
        return side or None, float(amount.removeprefix("$"))
    except ValueError:
        raise ClinferError(f"--price-per-hour '{text}' is not of the form 2.50 or SIDE=2.50.") from None
