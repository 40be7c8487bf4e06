"""Finds the input files, and derives the output path of each."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from server.commands.transcribe.reporter import Reporter

# These filter directory searches only. A file named on the command line may have any extension.
_MEDIA_EXTENSIONS = """3g2 3gp aac ac3 aif aifc aiff amr ape asf au avi awb caf dts eac3 flac flv
m2ts m4a m4b m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts mxf oga ogg ogv opus sph spx ts vob w64
wav weba webm wma wmv wv"""
MEDIA_SUFFIXES = {f".{extension}" for extension in _MEDIA_EXTENSIONS.split()}


def find_input_files(inputs: list[Path], reporter: Reporter) -> list[Path]:
    """Expand the directories in `inputs`, drop duplicates, and report paths that are not files."""
    files_by_absolute_path: dict[str, Path] = {}
    for path in inputs:
        files = list(_search_directory(path, reporter)) if os.path.isdir(path) else [path]
        if not files:
            reporter.record_failure(path, "The directory has no audio or video files.")
        for file in files:
            if os.path.isfile(file):
                files_by_absolute_path.setdefault(os.path.abspath(file), file)
            else:
                reason = "Not a file." if os.path.exists(file) else "No such file."
                reporter.record_failure(file, reason)
    return list(files_by_absolute_path.values())


def derive_output_paths(files: list[Path], suffix: str) -> list[Path]:
    """Return a unique output path in the directory of each file.

    `suffix` replaces the file's own, unless that collides: a.wav and a.mp3 get a.wav.txt and
    a.mp3.txt.
    """
    replaced_paths = [file.with_suffix(suffix) for file in files]
    appended_paths = [file.with_name(file.name + suffix) for file in files]
    key_counts = Counter(map(_get_collision_key, [*files, *replaced_paths, *appended_paths]))
    return [
        replaced if key_counts[_get_collision_key(replaced)] == 1 else appended
        for replaced, appended in zip(replaced_paths, appended_paths)
    ]


def rebase_paths(paths: list[Path], inputs: list[Path], output_directory: Path) -> list[Path]:
    """Map `paths` from the common parent directory of `inputs` to `output_directory`."""
    input_directories = [
        os.path.abspath(path if os.path.isdir(path) else path.parent)
        for path in inputs
        if os.path.exists(path)
    ]
    common_directory = os.path.commonpath(input_directories)
    return [output_directory / os.path.relpath(path, common_directory) for path in paths]


def write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".keel-{os.getpid()}.part")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _search_directory(root: Path, reporter: Reporter) -> Iterator[Path]:
    def report_error(error: OSError) -> None:
        reporter.record_failure(error.filename, error)

    ignored_count = 0
    for directory, subdirectories, file_names in os.walk(root, onerror=report_error):
        subdirectories[:] = _sort_visible_names(subdirectories)
        for name in _sort_visible_names(file_names):
            if Path(name).suffix.lower() in MEDIA_SUFFIXES:
                yield Path(directory, name)
            else:
                ignored_count += 1
    if ignored_count:
        reporter.print_message(
            f"{root}: files ignored because they have no audio or video extension: {ignored_count}"
        )


def _sort_visible_names(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _get_collision_key(path: Path) -> str:
    return os.path.abspath(path).casefold()  # some file systems are case-insensitive
