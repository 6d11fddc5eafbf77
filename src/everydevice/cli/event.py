"""The option that the commands for GitHub share."""

import click

from everydevice.cli.arguments import PATH

event_option = click.option(
    "--event",
    metavar="FILE",
    type=PATH,
    envvar="GITHUB_EVENT_PATH",
    show_envvar=True,
    help="The Actions event.",
)
