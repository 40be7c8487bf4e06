"""An HTTP response whose body is encoded with msgspec."""

import msgspec
from fastapi.responses import JSONResponse


class JsonResponse(JSONResponse):
    """Accepts msgspec Structs as well as built-in types."""

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)
