"""The `keel` command. Subcommands import their dependencies lazily, to keep `--help` fast."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

app = typer.Typer(
    help="A speech-to-text server that stays level under load.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigOption = Annotated[Path | None, Option(envvar="KEEL_CONFIG", help="A YAML settings file.")]
DeviceOption = Annotated[str | None, Option(help="auto, cpu or cuda:N", show_default="auto")]
PrecisionOption = Annotated[
    str | None, Option(help="auto, fp32, 16 or 8 (int8, on a CPU)", show_default="auto")
]
LanguageOption = Annotated[
    str | None, Option(help="A tag or name, such as en or German.", show_default="detected")
]
ChunkMsOption = Annotated[int | None, Option(help="Nemotron's streaming chunk size.")]
ApiKeyOption = Annotated[str | None, Option(envvar="KEEL_API_KEY", help="The server's API key.")]


class OutputFormat(StrEnum):
    TXT = "txt"
    JSON = "json"
    SRT = "srt"
    VTT = "vtt"


class ChannelMode(StrEnum):
    AUTO = "auto"
    MIX = "mix"
    SEPARATE = "separate"


def exit_with_error(error: Exception) -> NoReturn:
    """Print `error` on one line of stderr, and exit with code 1."""
    typer.echo(" ".join(["keel:", *str(error).split()]), err=True)
    raise typer.Exit(1)


@app.command()
def serve(
    model: Annotated[
        list[str] | None,
        Option(help="A Hub id, directory or .nemo file. Repeatable; the first is the default."),
    ] = None,
    aligner: Annotated[
        str | None, Option(help="A Qwen3-ForcedAligner checkpoint, for Qwen word timestamps.")
    ] = None,
    config: ConfigOption = None,
    host: Annotated[str | None, Option(show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(show_default="8000")] = None,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    chunk_ms: ChunkMsOption = None,
    head: Annotated[str | None, Option(help="The decoder of a NeMo hybrid: rnnt or ctc.")] = None,
    max_streams: Annotated[int | None, Option(show_default="256, or 8 on a CPU")] = None,
    memory_limit: Annotated[
        str | None, Option(help="A size, such as 12GiB.", show_default="90% of free memory")
    ] = None,
    api_key: Annotated[str | None, Option(help="Require this bearer key.")] = None,
    allow_anonymous: Annotated[
        bool | None,
        Option("--allow-anonymous", help="Allow a non-loopback host without an API key."),
    ] = None,
) -> None:
    """Serve OpenAI's transcription API, for files and live audio."""
    from server.process import configure_logging
    from server.settings import SettingsError, load_settings
    from server.supervisor.errors import ServerError
    from server.supervisor.main import run_server

    configure_logging()
    try:
        settings = load_settings(
            config,
            model=model,
            aligner=aligner,
            host=host,
            port=port,
            device=device,
            precision=precision,
            chunk_ms=chunk_ms,
            head=head,
            max_streams=max_streams,
            memory_limit=memory_limit,
            api_key=api_key,
            allow_anonymous=allow_anonymous,
        )
        run_server(settings)
    except (SettingsError, ServerError) as error:
        exit_with_error(error)


@app.command()
def transcribe(
    inputs: Annotated[
        list[Path], Argument(readable=False, help="Audio or video files, or directories of them.")
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A directory, or a file such as talk.srt.",
            show_default="stdout for one file, otherwise next to each input",
        ),
    ] = None,
    output_format: Annotated[
        OutputFormat | None, Option("--format", "-f", show_default="txt")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace transcripts instead of skipping their files.")
    ] = False,
    model: Annotated[
        str | None, Option(help="A checkpoint, as for serve, or a running server's model name.")
    ] = None,
    language: LanguageOption = None,
    prompt: Annotated[str | None, Option(help="Context text for the model.")] = None,
    keyword: Annotated[list[str] | None, Option(help="A term to boost. Repeatable.")] = None,
    channels: Annotated[
        ChannelMode, Option(help="Mix a file's channels, or transcribe each. auto separates calls.")
    ] = ChannelMode.AUTO,
    word_times: Annotated[
        bool, Option("--word-times", help="Add word timestamps to json output.")
    ] = False,
    jobs: Annotated[int, Option("--jobs", "-j", min=1, max=512, help="Concurrent uploads.")] = 8,
    url: Annotated[
        str | None,
        Option(
            envvar="KEEL_URL",
            help="A running Keel server.",
            show_default="a local server, otherwise a temporary one",
        ),
    ] = None,
    api_key: ApiKeyOption = None,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    config: ConfigOption = None,
) -> None:
    """Transcribe files and directories, with a running server or a temporary one."""
    from server.commands.transcribe.batch import BatchTranscriber
    from server.commands.transcribe.client import FatalClientError
    from server.process import configure_logging, interrupt_on_signals
    from server.settings import SettingsError, load_settings

    configure_logging(logging.WARNING)
    interrupt_on_signals()
    fields = [("language", language or ""), ("prompt", prompt or ""), ("channels", channels.value)]
    fields += [("keywords[]", term) for term in keyword or []]
    if word_times:
        fields.append(("timestamp_granularities[]", "word"))
    transcriber = BatchTranscriber(
        inputs=inputs,
        output=output,
        output_format=output_format,
        overwrite=overwrite,
        concurrency=jobs,
    )
    try:
        settings = load_settings(
            config,
            model=[model] if model else None,
            device=device,
            precision=precision,
            api_key=api_key,
            host="127.0.0.1",
        )
        raise typer.Exit(0 if transcriber.run(url, settings, fields) else 1)
    except (SettingsError, FatalClientError) as error:
        exit_with_error(error)


@app.command()
def bench(
    inputs: Annotated[
        list[Path], Argument(exists=True, help="Audio files, or JSON lines of `audio` and `text`.")
    ],
    url: Annotated[str, Option(help="Any server with OpenAI's API.")] = "http://127.0.0.1:8000",
    model: str = "whisper-1",
    language: Annotated[
        str | None, Option(help="Force this language, and skip clips in other languages.")
    ] = None,
    api_key: ApiKeyOption = None,
    streams: Annotated[int, Option(min=0, help="Live streams, paced in real time.")] = 0,
    clients: Annotated[int, Option(min=1, help="Without --streams: clients uploading files.")] = 1,
    seconds: Annotated[float, Option(min=0, help="Duration. 0 sends each clip once.")] = 0,
    frame_ms: Annotated[int, Option(min=10, help="Audio duration of each live message.")] = 160,
    binary: Annotated[bool, Option(help="Send 16 kHz binary frames, not 24 kHz JSON.")] = False,
    vad: Annotated[bool, Option(help="End turns with server VAD instead of commits.")] = False,
    g711: Annotated[bool, Option(help="Send live audio as 8 kHz mu-law.")] = False,
    word_times: Annotated[bool, Option(help="Request word timestamps for each file.")] = False,
    sse: Annotated[bool, Option(help="Request each file's text as server-sent events.")] = False,
    processes: Annotated[int | None, Option(min=1, show_default="by load and CPU cores")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Load-test a running server, and report latency, throughput, failures and WER."""
    from server.audio.container import AudioDecodeError
    from server.commands.bench.clips import get_common_language, load_clips
    from server.commands.bench.config import BenchmarkConfig
    from server.commands.bench.report import build_report, print_report
    from server.commands.bench.runner import run_benchmark

    config = BenchmarkConfig(
        url=url,
        model=model,
        language=language,
        api_key=api_key,
        stream_count=streams,
        upload_client_count=clients,
        duration_seconds=seconds,
        frame_ms=frame_ms,
        use_binary_frames=binary,
        use_server_vad=vad,
        use_g711=g711,
        use_word_timestamps=word_times,
        use_sse=sse,
    )
    try:
        clips = load_clips(inputs, language)
    except AudioDecodeError as error:
        exit_with_error(error)
    stats = run_benchmark(config, clips, processes)
    print_report(build_report(config, stats, get_common_language(clips)), as_json=as_json)
    raise typer.Exit(1 if stats.failures else 0)


@app.command()
def check(
    model: Annotated[str, Argument(help="A Hub id or a directory.")],
    audio: Annotated[
        Path,
        Argument(exists=True, dir_okay=False, help="An audio file. Only its start is compared."),
    ],
    language: LanguageOption = None,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    chunk_ms: ChunkMsOption = None,
) -> None:
    """Run a checkpoint in Keel and in transformers, and compare the transcripts."""
    from models.text.languages import UnsupportedLanguageError
    from server.audio.container import AudioDecodeError
    from server.commands.check import check
    from server.engine.loading import STARTUP_ERRORS
    from server.settings import SettingsError, load_settings

    try:
        settings = load_settings(
            model=[model],
            device=device,
            precision=precision,
            chunk_ms=chunk_ms,
            max_streams=1,
            full_window=True,
        )
        raise typer.Exit(0 if check(settings, audio, language) else 1)
    except (UnsupportedLanguageError, AudioDecodeError, SettingsError, *STARTUP_ERRORS) as error:
        exit_with_error(error)
