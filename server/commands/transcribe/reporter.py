"""Progress and error messages, all of which go to stderr."""

from collections import Counter
from pathlib import Path

from rich import progress
from rich.console import Console


class Reporter:
    """Prints and counts the outcome of each file."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._outcome_counts = Counter(transcribed=0, skipped=0, failed=0)
        self._printed_messages: set[str] = set()

    @property
    def has_failures(self) -> bool:
        return self._outcome_counts["failed"] > 0

    def print_message(self, message: str) -> None:
        self._console.print(
            _escape_unprintable(message), markup=False, highlight=False, emoji=False
        )

    def print_hint(self, message: str) -> None:
        """Print `message` only if stderr is a terminal."""
        if self._console.is_terminal:
            self.print_message(message)

    def print_once(self, message: str) -> None:
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            self.print_message(message)

    def record_success(self, input_path: Path, output_path: Path | None) -> None:
        self._outcome_counts["transcribed"] += 1
        if output_path:
            self.print_message(f"{input_path} -> {output_path}")

    def record_skip(self, input_path: Path, output_path: Path) -> None:
        self._outcome_counts["skipped"] += 1
        self.print_message(
            f"{input_path}: skipped, since {output_path} exists. --overwrite replaces it."
        )

    def record_failure(self, input_path: Path, reason: Exception | str) -> None:
        self._outcome_counts["failed"] += 1
        self.print_message(f"keel: {input_path}: {reason}")

    def print_summary(self) -> None:
        """Print the count of each outcome, if there was more than one file."""
        if self._outcome_counts.total() > 1:
            counts = (f"{count} {outcome}" for outcome, count in self._outcome_counts.items())
            self.print_message(", ".join(counts))

    def create_progress_bar(self) -> progress.Progress:
        return progress.Progress(
            progress.SpinnerColumn(),
            "Transcribing",
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_interactive,
        )


def _escape_unprintable(text: str) -> str:
    """Escape the line breaks, control codes and undecodable bytes that a file name may contain."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
