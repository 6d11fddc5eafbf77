"""`everydevice devices`."""

from pathlib import Path

import click

from everydevice.backends.loading import installed_backends, run_setups
from everydevice.cli.arguments import echo_json, format_option
from everydevice.config import find_root, load_settings


@click.command()
@click.option("--setup", "setups", multiple=True, metavar="MODULE[:FUNCTION]", help="Load a backend first.")
@format_option()
def command(setups: tuple[str, ...], output_format: str) -> None:
    """What this machine has, and why a device is missing."""
    root = find_root(Path.cwd())
    settings = load_settings(root, {"setup": list(setups)} if setups else {})
    announced = run_setups([*settings.setup, *(e.value for e in installed_backends())], [Path.cwd(), root])
    # Imported only now, so that --help and bad settings do not wait for torch.
    import torch

    from everydevice.backends import registry

    machine = registry.survey(announced)
    rows = [
        {
            "name": name,
            "status": machine.status(name),
            "hardware": machine.present[name].hardware if name in machine.present else None,
            "reason": machine.absent.get(name),
        }
        for name in machine.names
    ]
    if output_format == "json":
        echo_json({"torch": str(torch.__version__), "devices": rows})
        return
    click.echo(f"torch {torch.__version__}")
    width = max(map(len, machine.names))
    for row in rows:
        detail = row["reason"] or row["hardware"] or ("holds no values" if row["name"] == "meta" else "")
        click.echo(f"{row['name']:{width}}  {row['status']:10}  {detail}".rstrip())
