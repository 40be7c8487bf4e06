"""Converts the flat session fields of OpenAI's beta protocol to their current form."""

from typing import Any

from server.protocols.openai.errors import ApiError

FORMAT_FIELD = "input_audio_format"
AUDIO_INPUT_FIELDS = {  # beta field -> its key in `audio.input`
    FORMAT_FIELD: "format",
    "input_audio_transcription": "transcription",
    "turn_detection": "turn_detection",
}
AUDIO_FORMATS = {
    "pcm16": {"type": "audio/pcm", "rate": 24000},
    "g711_ulaw": {"type": "audio/pcmu"},
    "g711_alaw": {"type": "audio/pcma"},
}


def convert_beta_fields(session: dict[str, Any]) -> dict[str, Any]:
    """Return the update that the beta fields of `session` specify, or raise `ApiError`."""
    audio_input = {
        key: session[name] for name, key in AUDIO_INPUT_FIELDS.items() if name in session
    }
    if (format_name := audio_input.get("format")) is not None:
        if not isinstance(format_name, str) or format_name not in AUDIO_FORMATS:
            message = f"Invalid `{FORMAT_FIELD}`: it must be one of {', '.join(AUDIO_FORMATS)}."
            raise ApiError(400, message, param=FORMAT_FIELD, code="invalid_value")
        audio_input["format"] = AUDIO_FORMATS[format_name]
    return {"audio": {"input": audio_input}}
