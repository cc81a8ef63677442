"""The data files that a path, directory, glob, URI or list names."""

import glob
import io
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from urllib.parse import unquote

import pyarrow as pa
lazy import pyarrow.fs as pafs

from relflow.errors import DataError

FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "ipc"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    ".xlsx": "xlsx",
}
COMPRESSIONS_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
# Files that may lie beside data files. Any other file of an unknown format in a directory or a glob is an error.
NON_DATA_FILE = re.compile(
    r"(readme|licen[cs]e|changelog|notice)(\.txt)?|makefile|thumbs\.db|~\$.*|.*\$folder\$"
    r"|.*\.(md|rst|html?|pdf|docx?|png|jpe?g|svg|log|ya?ml|toml|ini|py|r|sh|sql|ipynb|rf|crc|md5|sha\d*|metadata)",
    re.IGNORECASE,
)
# Directories in which writers keep their metadata and unfinished files.
HIDDEN_DIRECTORY = re.compile(r"\..*|__\w+__|__MACOSX|__magic.*|_temporary.*|_(spark_)?metadata|_checkpoints?")
PARTITION_DIRECTORY = re.compile(r"(\w[\w .%-]*)=(.*)")
NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
# For each table format, a directory that marks a table's root. Such a table also holds files that were deleted from it.
TABLE_MARKERS = {"a Delta table": "_delta_log", "a Hudi table": ".hoodie", "an Iceberg table": "metadata"}

# `dataclass` evaluates annotations, which would import `pyarrow.fs` at start-up. An alias is evaluated lazily.
type FileSystem = pafs.FileSystem


@dataclass
class DataFile:
    path: str
    filesystem: FileSystem
    format: str
    # The values of the partition columns: text from `key=value` directories, or typed by an Arrow partitioning.
    partition_values: dict[str, object] = field(default_factory=dict)

    def open_binary(self) -> pa.NativeFile:
        """Open the decompressed content for random access."""
        if compression := get_compression(self.path):
            with self.filesystem.open_input_stream(self.path, compression) as stream:
                return pa.BufferReader(stream.read())
        return self.filesystem.open_input_file(self.path)

    def open_text(self, encoding: str) -> io.TextIOWrapper:
        stream = self.filesystem.open_input_stream(self.path, get_compression(self.path), buffer_size=1 << 16)
        return io.TextIOWrapper(stream, encoding, newline="")


def get_compression(path: str) -> str | None:
    return COMPRESSIONS_BY_SUFFIX.get(PurePath(path).suffix.lower())


def get_format_suffix(path: str) -> str:
    """The suffix of `path` before that of its compression."""
    return PurePath(PurePath(path).stem if get_compression(path) else path).suffix.lower()


def resolve_location(location: str, filesystem: pafs.FileSystem | None) -> tuple[pafs.FileSystem, str]:
    if "://" not in location:
        return filesystem or pafs.LocalFileSystem(), location
    try:
        uri_filesystem, path = pafs.FileSystem.from_uri(location)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"Cannot open the URI ({error}). Check its scheme and path.") from error
    return filesystem or uri_filesystem, path


def get_file_type(filesystem: pafs.FileSystem, path: str) -> pafs.FileType:
    try:
        return filesystem.get_file_info(path).type
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"Cannot open {path}: {error}") from error


def find_table_format(filesystem: pafs.FileSystem, directory: str) -> str | None:
    """The key in `TABLE_MARKERS` of the table whose root is `directory`, if it is one."""
    for table_format, marker in TABLE_MARKERS.items():
        marker_path = f"{directory.rstrip('/')}/{marker}"
        try:
            if filesystem.get_file_info(marker_path).type != pafs.FileType.Directory:
                continue
            entries = filesystem.get_file_info(pafs.FileSelector(marker_path)) if marker == "metadata" else None
        except pa.ArrowException, OSError:
            continue  # The caller may have no access to an ancestor of its data.
        if entries is None or any(".metadata.json" in entry.base_name for entry in entries):
            return table_format
    return None


def check_outside_tables(filesystem: pafs.FileSystem, paths: Iterable[str]) -> None:
    """Raise if one of the files `paths` belongs to a Delta, Hudi or Iceberg table."""
    is_local = isinstance(filesystem, pafs.LocalFileSystem)
    parents = {PurePath(os.path.abspath(path) if is_local else path).parent for path in paths}
    directories = {ancestor for parent in parents for ancestor in (parent, *parent.parents)}
    for directory in sorted(each for each in directories if each.name and "=" not in each.name):
        if table_format := find_table_format(filesystem, directory.as_posix()):
            is_delta = table_format == "a Delta table"
            fix = "Give that directory alone, as a path or URI." if is_delta else "Pass a scan of it as an Arrow table."
            raise DataError(f"{directory} is {table_format}, whose files include deleted rows. {fix}")


def is_hidden(name: str) -> bool:
    """Whether `name` has the prefix with which writers mark their metadata and unfinished work."""
    return name.startswith((".", "_")) and not PARTITION_DIRECTORY.fullmatch(name)


def iter_directory(filesystem: pafs.FileSystem, directory: str) -> Iterator[str]:
    """Yield the non-empty files under `directory`."""
    if isinstance(filesystem, pafs.LocalFileSystem):
        # Arrow's listing omits a broken symbolic link, which may stand for a data file.
        yield from (str(path) for path in Path(directory).rglob("*") if not os.path.exists(path))
    try:
        entries = filesystem.get_file_info(pafs.FileSelector(directory, recursive=True))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"Cannot list {directory}: {error}") from error
    yield from (entry.path for entry in entries if entry.type != pafs.FileType.Directory and entry.size != 0)


def iter_glob(filesystem: pafs.FileSystem, pattern: str) -> Iterator[str]:
    """Yield the non-empty local files that match `pattern`, and those under the directories that match it."""
    for path in glob.iglob(pattern, recursive=True):
        if os.path.isdir(path):
            yield from iter_directory(filesystem, path) if "**" not in pattern else ()
        elif not os.path.isfile(path) or os.path.getsize(path):
            yield path


def select_data_files(paths: Iterable[str], depth: int, location: str, has_format_option: bool) -> list[str]:
    """The `paths` from a directory or a glob, without metadata and documentation.

    The first `depth` components of each path are those that the caller spelled out.
    """
    visible: list[str] = []
    underscored: list[str] = []
    for path in paths:
        *directories, name = PurePath(path).parts[depth:]
        if name.startswith(".") or NON_DATA_FILE.fullmatch(name) or any(map(HIDDEN_DIRECTORY.fullmatch, directories)):
            continue
        (underscored if name.startswith("_") or any(map(is_hidden, directories)) else visible).append(path)
    suffixes = set(map(get_format_suffix, visible))
    for path in underscored:
        if get_format_suffix(path) in suffixes & FORMATS_BY_SUFFIX.keys():
            raise DataError(f"{path} may be data or an unfinished file. Remove the leading underscore, or move it.")
    if not has_format_option and len({FORMATS_BY_SUFFIX.get(suffix) for suffix in suffixes} - {None}) > 1:
        raise DataError(f"{location} mixes {' and '.join(sorted(suffixes))} files. Choose one format with a glob.")
    return visible


def parse_partition_values(path: str) -> dict[str, object]:
    matches = filter(None, map(PARTITION_DIRECTORY.fullmatch, PurePath(path).parts[:-1]))
    return {unquote(match[1]): None if match[2] == NULL_PARTITION_VALUE else unquote(match[2]) for match in matches}


def list_data_files(
    location: str, filesystem: pafs.FileSystem | None, name_regex: str | None, file_format: str | None
) -> list[DataFile]:
    """The files at one `location`, sorted by path. `file_format` overrides their suffixes."""
    filesystem, path = resolve_location(location, filesystem)
    file_type = get_file_type(filesystem, path)
    is_glob = file_type == pafs.FileType.NotFound and glob.has_magic(path)
    is_listing = is_glob or file_type == pafs.FileType.Directory
    if is_glob and not isinstance(filesystem, pafs.LocalFileSystem):
        raise DataError(f"{path} is a glob, which only local paths support. Give its directory, with match=.")
    if not is_listing and file_type == pafs.FileType.NotFound:
        raise DataError(f"{path} does not exist. Check the path.")
    paths = list((iter_glob if is_glob else iter_directory)(filesystem, path)) if is_listing else [path]
    paths = [each for each in paths if name_regex is None or re.fullmatch(name_regex, PurePath(each).name)]
    if is_listing:
        check_outside_tables(filesystem, paths)
        parts = PurePath(path).parts
        depth = next(index for index, part in enumerate(parts) if glob.has_magic(part)) if is_glob else len(parts)
        paths = select_data_files(sorted(paths, key=PurePath), depth, location, file_format is not None)
    files = []
    for each in paths:
        if not (each_format := file_format or FORMATS_BY_SUFFIX.get(get_format_suffix(each))):
            raise DataError(
                f"{each} has no supported suffix ({', '.join(FORMATS_BY_SUFFIX)}, optionally followed by "
                f"{', '.join(COMPRESSIONS_BY_SUFFIX)}). Convert it, give rf.source(path, format=...)"
                + (", or leave it out with a glob." if is_listing else ".")
            )
        files.append(DataFile(each, filesystem, each_format, parse_partition_values(each)))
    return files
