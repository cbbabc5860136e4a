"""The gatefit command. Heavy libraries load inside the commands, so that --help is quick."""

import atexit
import gc
import io
import sys
import warnings
from typing import cast

from gatefit.errors import GatefitError
from gatefit.support.identifiers import replace_unprintable
from gatefit.support.progress import record_command_start


def main() -> None:
    record_command_start()
    from gatefit.cli.app import make_app

    # A netlist is millions of small objects, which the collector would otherwise traverse repeatedly,
    # and for one more second at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    try:
        make_app()(prog_name="gatefit")
    except (GatefitError, MemoryError) as error:
        reason = (
            error
            if isinstance(error, GatefitError)
            else "Out of memory. Use fewer events or a smaller model."
        )
        print(f"error: {replace_unprintable(reason)}", file=sys.stderr)
        sys.exit(1)
