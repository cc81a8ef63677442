"""Running the `relflow` command in process."""

from typer.testing import CliRunner

from relflow.cli.commands import app


def run_command(*arguments):
    """Return the standard output of a command that must succeed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_failing_command(*arguments):
    """Return the standard error of a command that must fail with one message and no output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code and not result.stdout
    assert result.stderr.count("Error: ") == 1
    return result.stderr
