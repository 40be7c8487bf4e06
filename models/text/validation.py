"""Conversion of pydantic validation errors to text."""

from typing import NamedTuple

from pydantic import ValidationError


class ValidationProblem(NamedTuple):
    field: str  # dotted path without list indices; empty for a model-level validator
    message: str


def format_validation_error(error: ValidationError) -> list[ValidationProblem]:
    """Return one problem for each entry of `error.errors()`, in the same order."""
    return [
        ValidationProblem(
            field=".".join(part for part in details["loc"] if isinstance(part, str)),
            message=details["msg"].removeprefix("Value error, "),
        )
        for details in error.errors()
    ]
