"""One run of `keel transcribe`, from input paths to written transcripts."""

import asyncio
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from server.commands.transcribe import paths
from server.commands.transcribe.client import (
    FatalClientError,
    FileRejectedError,
    FormFields,
    KeelClient,
)
from server.commands.transcribe.reporter import Reporter
from server.commands.transcribe.server_selection import connect_to_server
from server.settings import Settings
from server.supervisor.errors import ServerError

# The API's `response_format` for each output format, which is also the file extension.
RESPONSE_FORMATS = {"txt": "text", "json": "verbose_json", "srt": "srt", "vtt": "vtt"}


@dataclass(frozen=True, kw_only=True)
class Job:
    input_path: Path
    output_path: Path | None  # None for stdout


class BatchTranscriber:
    """Transcribes the files and directories in `inputs`, with `concurrency` requests at a time.

    `output` is a file if it has the extension of an output format, and otherwise a directory.
    """

    def __init__(
        self,
        *,
        inputs: list[Path],
        output: Path | None,
        output_format: str | None,
        overwrite: bool,
        concurrency: int,
    ) -> None:
        self._inputs = inputs
        self._output = output
        self._can_overwrite = overwrite
        self._concurrency = concurrency
        inferred_format = _infer_output_format(output)
        self._is_output_file = inferred_format is not None
        self._output_format = output_format or inferred_format or "txt"
        self._reporter = Reporter()
        self._stdout_transcript = b""

    def run(self, url: str | None, settings: Settings, fields: FormFields) -> bool:
        """Send `fields` with each file. Return True if every input file now has a transcript."""
        fields = [*fields, ("response_format", RESPONSE_FORMATS[self._output_format])]
        if jobs := [job for job in self._plan_jobs() if self._prepare_output(job)]:
            try:
                asyncio.run(self._run_jobs(jobs, url, settings, fields))
            except* (FatalClientError, ServerError) as group:
                raise FatalClientError(_get_first_leaf_exception(group)) from None
            # Written last, because the progress bar would overwrite it on a terminal.
            sys.stdout.buffer.write(self._stdout_transcript)
            sys.stdout.buffer.flush()
        self._reporter.print_summary()
        return not self._reporter.has_failures

    def _plan_jobs(self) -> list[Job]:
        is_single_input = len(self._inputs) == 1 and not os.path.isdir(self._inputs[0])
        if self._is_output_file and not is_single_input:
            raise FatalClientError(
                f"{self._output} can hold only one transcript: set --output to a directory"
            )
        files = paths.find_input_files(self._inputs, self._reporter)
        if self._is_output_file or (is_single_input and not self._output):
            return [Job(input_path=file, output_path=self._output) for file in files]
        output_paths = paths.derive_output_paths(files, f".{self._output_format}")
        if files and self._output:
            output_paths = paths.rebase_paths(output_paths, self._inputs, self._output)
        return [Job(input_path=file, output_path=path) for file, path in zip(files, output_paths)]

    def _prepare_output(self, job: Job) -> bool:
        """Create the output directory, and return True if the job's transcript can be written.

        This runs before any upload, so that no transcription time is wasted.
        """
        if not job.output_path:
            return True
        try:
            if self._is_protected(job.output_path):
                self._reporter.record_skip(job.input_path, job.output_path)
                return False
            job.output_path.parent.mkdir(parents=True, exist_ok=True)
            if job.output_path.is_dir() or not os.access(job.output_path.parent, os.W_OK):
                raise PermissionError(f"Cannot write {job.output_path}.")
        except OSError as error:
            self._reporter.record_failure(job.input_path, error)
            return False
        return True

    def _is_protected(self, output_path: Path) -> bool:
        return os.path.lexists(output_path) and not self._can_overwrite

    async def _run_jobs(
        self, jobs: list[Job], url: str | None, settings: Settings, fields: FormFields
    ) -> None:
        pending_jobs = iter(jobs)  # shared by the workers

        async def run_worker() -> None:
            for job in pending_jobs:
                await self._run_job(job, client, [*fields, ("model", model)])
                progress_bar.advance(progress_task)

        async with connect_to_server(url, settings, self._reporter) as (client, model):
            with self._reporter.create_progress_bar() as progress_bar:
                progress_task = progress_bar.add_task("", total=len(jobs))
                async with asyncio.TaskGroup() as workers:
                    for _ in range(self._concurrency):
                        workers.create_task(run_worker())

    async def _run_job(self, job: Job, client: KeelClient, fields: FormFields) -> None:
        try:
            transcript = await client.transcribe_file(job.input_path, fields)
            if self._output_format == "json":
                transcript += b"\n"
            if not job.output_path:
                self._stdout_transcript = transcript
            elif self._is_protected(job.output_path):  # created during the request
                self._reporter.record_skip(job.input_path, job.output_path)
                return
            else:
                paths.write_atomically(job.output_path, transcript)
        except (FileRejectedError, OSError) as error:
            self._reporter.record_failure(job.input_path, error)
        else:
            self._reporter.record_success(job.input_path, job.output_path)


def _infer_output_format(output: Path | None) -> str | None:
    """Return the format that the extension of `output` selects, or None if it is not a file."""
    if not output or os.path.isdir(output):
        return None
    extension = output.suffix.removeprefix(".").lower()
    return extension if extension in RESPONSE_FORMATS else None


def _get_first_leaf_exception(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
