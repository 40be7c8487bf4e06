"""Selects a server: the one at `--url`, else a running local one, else a temporary one."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from functools import partial

from pydantic import SecretStr

from models.loading.naming import get_model_name
from server.commands.transcribe.client import (
    FatalClientError,
    KeelClient,
    ServerUnreachableError,
    open_session,
)
from server.commands.transcribe.reporter import Reporter
from server.settings import Settings
from server.supervisor.main import POLL_INTERVAL_SECONDS, Supervisor, run_supervisor

# Timeouts of the first request to a server.
EXPLICIT_SERVER_TIMEOUT_SECONDS = 30
LOCAL_SERVER_TIMEOUT_SECONDS = 3


@contextlib.asynccontextmanager
async def connect_to_server(
    url: str | None, settings: Settings, reporter: Reporter
) -> AsyncIterator[tuple[KeelClient, str]]:
    """Yield a client and the served name of the model. With an empty name, the server routes."""
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    async with open_session() as session:
        create_client = partial(KeelClient, session=session, on_retry=reporter.print_once)
        if url:
            client = create_client(url=_normalize_base_url(url), api_key=api_key)
            yield client, await _select_model(client, settings, EXPLICIT_SERVER_TIMEOUT_SECONDS)
            return
        client = create_client(url=f"http://{settings.host}:{settings.port}", api_key=api_key)
        model = await _probe_local_server(client, settings, reporter) if settings.port else None
        if model is not None:
            reporter.print_message(f"Using {model or 'the server'} at {client.url}")
            yield client, model
            return
        reporter.print_hint(
            "Starting a server for this run. `keel serve` would keep the model loaded."
        )
        random_key = secrets.token_urlsafe()  # other users of the machine can connect to loopback
        async with _run_temporary_server(settings, random_key) as temporary_url:
            yield create_client(url=temporary_url, api_key=random_key), ""


def _normalize_base_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


async def _select_model(client: KeelClient, settings: Settings, timeout_seconds: float) -> str:
    """Return the name to send, which is empty unless `settings` select a specific model."""
    served_names = await client.list_models(timeout_seconds)
    name = get_model_name(settings.model[0]) if settings.model else served_names[0]
    if name not in served_names:
        raise FatalClientError(f"{client.url} has no model {name}, only {', '.join(served_names)}")
    return "" if len(settings.model) != 1 and name == served_names[0] else name


async def _probe_local_server(
    client: KeelClient, settings: Settings, reporter: Reporter
) -> str | None:
    """Return the result of `_select_model`, or None if the local server is absent or unusable."""
    try:
        return await _select_model(client, settings, LOCAL_SERVER_TIMEOUT_SECONDS)
    except ServerUnreachableError:
        return None
    except FatalClientError as error:
        reporter.print_message(str(error))
        return None


@contextlib.asynccontextmanager
async def _run_temporary_server(settings: Settings, api_key: str) -> AsyncIterator[str]:
    """Yield the URL of a server that this process supervises, so that both exit together."""
    overrides = {"port": 0, "max_streams": 1, "api_key": SecretStr(api_key)}
    with run_supervisor(settings.model_copy(update=overrides)) as supervisor:
        async with asyncio.TaskGroup() as tasks:
            poll_task = tasks.create_task(_poll_supervisor(supervisor))
            while not supervisor.has_started:  # noqa: ASYNC110
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
            yield supervisor.url
            poll_task.cancel()


async def _poll_supervisor(supervisor: Supervisor) -> None:
    while True:
        supervisor.poll(timeout_seconds=0)
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
