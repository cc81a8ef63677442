"""The Typer application. Commands import what they need when they run, so that `--help` is fast."""

import functools
import warnings
from collections.abc import Callable

import typer

import relflow as rf
from relflow.cli import demo, preparing, reporting, scoring, training

app = typer.Typer(
    help=rf.__doc__, no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)


def register_command(name: str, function: Callable[..., None]) -> None:
    """Add a command whose errors and warnings are printed as one-line messages."""

    @functools.wraps(function)
    def run_command(**options: object) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
            try:
                function(**options)
            except BrokenPipeError:
                raise  # Typer exits silently when the reader of a pipe closes it.
            except (ValueError, OSError, ImportError, RuntimeError) as error:
                message = error.strerror if isinstance(error, OSError) and not error.filename else None
                typer.echo(f"Error: {message or error}", err=True)
                raise typer.Exit(1) from None

    app.command(name)(run_command)


register_command("infer", preparing.run_infer)
register_command("nest", preparing.run_nest)
register_command("fit", training.run_fit)
register_command("backtest", training.run_backtest)
register_command("predict", scoring.run_predict)
register_command("evaluate", reporting.run_evaluate)
register_command("explain", reporting.run_explain)
register_command("serve", scoring.run_serve)
register_command("demo", demo.run_demo)
