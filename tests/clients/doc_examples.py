"""Loads the examples in docs/clients.md, so that the tests run the code that users copy."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCUMENTED_ADDRESS = "127.0.0.1:8000"


def load_example(server, client_name, mode, extra_arguments=""):
    """Return the code under the headings `client_name` and `mode`, edited to connect to `server`.

    `extra_arguments` is source code, and is inserted after the API key argument.
    """
    markdown = (REPOSITORY_ROOT / "docs" / "clients.md").read_text()
    pattern = rf"## {client_name}\n.*?### {mode}\n.*?```\w+\n(.*?)```"
    code = re.search(pattern, markdown, re.DOTALL)[1]
    assert code.count(DOCUMENTED_ADDRESS) == 1
    code = code.replace(DOCUMENTED_ADDRESS, server.url.removeprefix("http://"))
    arguments = f'"{server.key}", {extra_arguments}' if extra_arguments else f'"{server.key}"'
    return code.replace('"none"', arguments)


def run_example(code):
    """Execute Python `code`, and return its global namespace."""
    namespace = {}
    exec(code, namespace)
    return namespace
