"""The options and output functions that commands share."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gatefit.report.summary import format_count
from gatefit.support import progress

if TYPE_CHECKING:
    from rich.console import Console

    from gatefit.driver.design import Design

FILES_HELP = "FILE, FILE:ARRAY or INPUT=FILE; one for each input, or one that holds them all."


def create_option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


Model = Annotated[Path, typer.Argument(help="An ONNX, QONNX, Keras, QKeras or HGQ2 file.", readable=False)]
Directory = Annotated[Path, typer.Argument(help="A folder that gatefit compile wrote.", readable=False)]
Data = Annotated[list[str] | None, create_option(f"Events: {FILES_HELP}", "FILE")]
Columns = Annotated[str | None, create_option("The table's columns to take, in order.", "A,B,...")]


def create_console() -> Console:
    from rich.console import Console

    return Console(highlight=False, markup=False, emoji=False)


def log_progress(status: str) -> AbstractContextManager[progress.StatusCallback]:
    """Show progress, also on a redirected standard error, so that the log of a batch job shows activity."""
    return progress.show_progress(status, log=True)


def verify_and_print(design: Design, events: Any = None, **options: Any) -> None:
    with log_progress("Simulating"):
        result = design.verify(events, **options)
    print(
        f"Verified: the {result.hdl} matches the emulator on every bit of "
        f"{format_count(result.events, 'event')} in {result.simulator}."
    )
    origin = f"in {result.directory}" if result.directory else "as generated"
    print(f"Simulated {', '.join(result.files)}, {origin}.")
