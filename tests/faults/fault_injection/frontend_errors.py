"""The methods of a front end in which a test can cause an exception."""

from injection import InjectionPoint

INJECTION_POINTS = [
    InjectionPoint(
        fault="delivery",
        target="server.transcription.live_session:LiveSession._emit_delta",
        get_prompts=lambda session, reply: [session._config.options.prompt],
    ),
    InjectionPoint(
        fault="input",
        target="server.transcription.live_session:LiveSession.append_audio",
        get_prompts=lambda session, audio: [session._config.options.prompt] if audio else [],
    ),
    InjectionPoint(
        fault="file job",
        target="server.transcription.file_job:FileJob._receive_next_transcript",
        get_prompts=lambda job: [job.options.prompt],
    ),
]
