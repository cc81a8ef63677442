"""The `relflow` command."""

import gc

from relflow.cli.commands import app

# Allocations between young collections. At the default, importing PyTorch spends much of its time collecting.
GC_THRESHOLD = 100_000


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    try:
        app(prog_name="relflow")
    finally:
        gc.freeze()  # The interpreter's final collections would traverse every imported module.
