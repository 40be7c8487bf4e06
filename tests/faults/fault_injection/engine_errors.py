"""The engine methods in which a test can inject an exception."""

from injection import InjectionPoint

INJECTION_POINTS = [
    InjectionPoint(
        fault="open",
        target="models.stream:Stream.__init__",
        get_prompts=lambda stream, options, *_, **__: [options.prompt],
    ),
    InjectionPoint(
        fault="launch",
        target="models.families.nemotron.pipeline:Pipeline._launch_batch",
        get_prompts=lambda pipeline, batch: [stream.options.prompt for stream in batch],
    ),
    InjectionPoint(
        fault="result",
        target="models.families.nemotron.stream:NemotronStream.on_result",
        get_prompts=lambda stream, result: [stream.options.prompt],
    ),
    InjectionPoint(
        fault="coroutine",
        target="models.loading.tokenizer:HuggingFaceTokenizer.encode",
        get_prompts=lambda tokenizer, text: [text],
    ),
]
