"""Atomic file writes: the output is either complete or unchanged."""

import errno
import glob
import os
import signal
import stat
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Errors that only a write raises. Any other OSError may come from the code that produces the content.
WRITE_ERROR_NUMBERS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS)
# A file name has at most 255 bytes, and a character at most 4.
MAX_PREFIX_LENGTH = 56

_open_temporary_paths: set[Path] = set()


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. Symbolic links and the file mode are kept."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is a device or a pipe. Give the name of a regular file.")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    # Dataset readers skip names with a leading dot, so the file of a killed process is never read as a result.
    temporary_path = target.with_name(f".{target.name[:MAX_PREFIX_LENGTH]}.{uuid.uuid4().hex[:8]}.partial")
    is_in_block = False
    with remove_on_exit(temporary_path):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.touch(0o666 if mode is None else 0o600)
            is_in_block = True
            yield temporary_path
            is_in_block = False
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if mode is not None:
                temporary_path.chmod(mode)
            temporary_path.replace(target)
        except OSError as error:
            if error.errno is None or (is_in_block and error.errno not in WRITE_ERROR_NUMBERS):
                raise
            raise OSError(error.errno, f"Cannot write {path}: {os.strerror(error.errno)}.") from error
    sync_directory(target.parent)


def sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows and some network file systems cannot sync a directory."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_abandoned_files(path: Path) -> None:
    """Remove the temporary files that killed processes left while they wrote `path`."""
    target = path.resolve()
    for file in target.parent.glob(f".{glob.escape(target.name[:MAX_PREFIX_LENGTH])}.*.partial"):
        if file not in _open_temporary_paths:
            file.unlink(missing_ok=True)


@contextmanager
def remove_on_exit(path: Path) -> Iterator[None]:
    """Remove `path` when the block ends, and also on SIGTERM unless the program has its own handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    installs_handler = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if installs_handler:
        signal.signal(signal.SIGTERM, handle_termination)
    _open_temporary_paths.add(path)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        _open_temporary_paths.discard(path)
        if installs_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def handle_termination(signal_number: int, frame: object) -> None:
    """Remove the open temporary files, then end the process by the signal's default action."""
    for path in list(_open_temporary_paths):
        path.unlink(missing_ok=True)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    raise SystemExit(128 + signal_number)  # Process 1 of a container ignores default actions.


# A forked child must not remove the files of its parent.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_temporary_paths.clear)
