from clinfer.cli import options
from clinfer.cli.printing import print_json, print_table
from clinfer.readable import size_text


def command(as_json: options.Json = False) -> None:
    """List the working OpenCL devices, best first."""
    from clinfer.device.discovery import devices, no_device_error

    working = devices()
    if as_json:
        print_json({"devices": [{"index": index, **found.to_json()} for index, found in enumerate(working)]})
    if not working:
        raise no_device_error()
    if not as_json:
        columns = (">index", "name", "kind", "platform", "driver", ">units", ">memory")
        rows = [
            (
                *(index, found.name, found.kind, found.platform, found.driver),
                *(found.capabilities.compute_units, size_text(found.capabilities.memory_bytes)),
            )
            for index, found in enumerate(working)
        ]
        print_table(columns, rows)
