"""The `replayhub` command."""

import os
import sys
from typing import Annotated, Any

import typer

from replayhub import ReplayHubError, __version__

from . import copying, manage, report, serve, top, transfer
from .logs import exit_with
from .terminal import plain

# Typer does not export it, and takes it from click or from its own copy, by version.
_UsageError: Any = typer.BadParameter.__base__
# Without rich's formatting, --help has much less to import.
app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command()(serve.serve)
app.command()(report.ls)
app.command()(report.info)
app.command()(top.top)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    manage.create
)
app.command()(manage.snapshot)
app.command()(manage.restore)
app.command()(manage.delete_snapshot)
app.command()(manage.clear)
app.command()(manage.delete)
app.command("import")(transfer.import_file)
app.command("export")(transfer.export_buffer)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    copying.copy
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"replayhub {__version__}")
        raise typer.Exit


@app.callback()
def replayhub(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A replay buffer that many processes share."""
    # Kubernetes and Docker's links set it to the address of a service that is named replayhub.
    # The port in that address is the service's, which need not be the server's.
    if os.environ.get("REPLAYHUB_PORT", "").startswith(("tcp://", "udp://", "sctp://")):
        del os.environ["REPLAYHUB_PORT"]


def run(arguments: list[str]) -> int:
    """Returns the exit status: 1 after an error, and 2 for arguments that make no sense."""
    try:
        status: int = app(arguments or ["--help"], "replayhub", standalone_mode=False) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        return 1
    except (ReplayHubError, OSError) as error:
        message, status = str(error), 1
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "replayhub"
        message, status = f"{error.format_message().rstrip('.')}; see `{command} --help`", 2
    print(f"error: {plain(message)}", file=sys.stderr)
    return status


def main() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    exit_with(run(sys.argv[1:]))
