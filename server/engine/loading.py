"""Loads the models that the settings name, plans their memory, and builds their scheduler."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import transformers

from cuda_cache.arena import CapacityRequest
from cuda_cache.budget import MemoryBudgetError, format_bytes
from cuda_cache.cuda import DeviceNotFoundError
from cuda_cache.device import Device
from cuda_cache.memory import MemoryManager
from models.auxiliary.interface import AuxiliaryModels
from models.auxiliary.vad import Vad
from models.config import DEVICE_PROFILES, DeviceProfile, ModelConfig
from models.context import LoadedModel, ModelContext
from models.interface import Model
from models.layers.precision import PrecisionError
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.registry import get_model_class, load_aligner
from server.engine.scheduler import FileQueue, Scheduler
from server.engine.step_executor import StepExecutor
from server.settings import Settings

log = logging.getLogger(__name__)

STARTUP_ERRORS = (MemoryBudgetError, DeviceNotFoundError, CheckpointError, PrecisionError)


@dataclass(frozen=True, kw_only=True)
class LoadedModels:
    """Everything that one engine serves. `models` and `file_queues` are keyed by model name."""

    memory: MemoryManager
    models: dict[str, Model]
    auxiliary: AuxiliaryModels
    file_queues: dict[str, FileQueue]
    executor: StepExecutor
    max_streams: int
    max_files: int

    def close(self) -> None:
        """Return the device memory of every model."""
        for model in [*self.models.values(), *self.auxiliary.get_models()]:
            model.close()


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """The checkpoints that the settings name."""

    models: list[Checkpoint]
    aligner: Checkpoint | None

    def get_revisions(self) -> dict[str, str]:
        """Return the commit hash of each checkpoint from the Hub, by its Hub id."""
        return {c.name: c.revision for c in [*self.models, self.aligner] if c and c.revision}


def get_device_profile(device: Device) -> DeviceProfile:
    return DEVICE_PROFILES[device.torch_device.type]


def find_checkpoints(
    settings: Settings,
    device: Device,
    revisions: Mapping[str, str],
    on_progress: Callable[[], None],
) -> Checkpoints:
    """Locate or download every checkpoint. `revisions` pins commit hashes by Hub id."""

    def find_checkpoint(source: str) -> Checkpoint:
        return Checkpoint.find(source, revisions.get(source), on_progress)

    models = list(map(find_checkpoint, settings.model or get_device_profile(device).default_models))
    [(name, count)] = Counter(checkpoint.name for checkpoint in models).most_common(1)
    if count > 1:
        raise CheckpointError(f"two models would both be called {name}")
    aligner = find_checkpoint(settings.aligner) if settings.aligner else None
    return Checkpoints(models=models, aligner=aligner)


def load_models(
    settings: Settings,
    device: Device,
    engine_index: int = 0,
    checkpoints: Checkpoints | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> LoadedModels:
    """Load this engine's models on `device`. Raises one of `STARTUP_ERRORS` if it cannot.

    `checkpoints` defaults to the latest revisions. `on_progress` is called between models.
    """
    checkpoints = checkpoints or find_checkpoints(settings, device, {}, on_progress)
    loader = _Loader(settings, device, engine_index)
    try:
        with loader.memory.translate_load_errors():
            return loader.load(checkpoints, on_progress)
    except MemoryBudgetError as error:
        count = settings.engine_count
        per_engine = f" for each of {count} engines" if count > 1 else ""
        raise MemoryBudgetError(
            f"not enough memory on {device.name}{per_engine}: {error}. "
            "Raise --memory-limit, lower --max-streams, or serve fewer or smaller models"
        ) from error


def create_executor(
    memory: MemoryManager, models: Sequence[LoadedModel], file_queues: Iterable[FileQueue] = ()
) -> StepExecutor:
    """Return an executor whose scheduler serves every queue of `models`."""
    scheduler = Scheduler(
        batch_queues=[queue for model in models for queue in model.context.batch_queues],
        allocation_queues=[queue for model in models for queue in model.context.allocation_queues],
        file_queues=file_queues,
        file_step_deadline_seconds=get_device_profile(memory.device).file_step_deadline_seconds,
    )
    return StepExecutor(scheduler, memory)


class _Loader:
    def __init__(self, settings: Settings, device: Device, engine_index: int) -> None:
        self._settings = settings
        self._engine_index = engine_index
        self._profile = get_device_profile(device)
        transformers.logging.disable_progress_bar()  # after the downloads, whose bars it also hides
        self.memory = MemoryManager(device, settings.memory_limit, settings.graph_idle_seconds)
        # An explicit `max_streams` must fit in the budget. The default may be reduced to fit.
        self._stream_capacity = CapacityRequest(
            requested=self._get_engine_share(
                settings.max_streams or self._profile.default_max_streams
            ),
            minimum=self._get_engine_share(settings.max_streams or 1),
        )

    def load(self, checkpoints: Checkpoints, on_progress: Callable[[], None]) -> LoadedModels:
        auxiliary, models = self._load_auxiliary_models(checkpoints), {}
        for checkpoint in checkpoints.models:
            on_progress()
            models[checkpoint.name] = self._load_model(checkpoint, auxiliary)
        on_progress()
        _link_fallback_models(list(models.values()))
        self._allocate_memory()
        live_capacities = [pool.capacity for model in models.values() for pool in model.live_pools]
        max_streams = min([self._stream_capacity.requested, *live_capacities])
        max_files = self._get_engine_share(
            self._settings.max_files or self._profile.default_max_files
        )
        log.info("Capacity: %d live streams and %d files at once", max_streams, max_files)
        file_queues = {
            name: FileQueue(max_running_chunks=model.info.max_concurrent_file_chunks)
            for name, model in models.items()
        }
        all_models = [*auxiliary.get_models(), *models.values()]
        return LoadedModels(
            memory=self.memory,
            models=models,
            auxiliary=auxiliary,
            file_queues=file_queues,
            executor=create_executor(self.memory, all_models, file_queues.values()),
            max_streams=max_streams,
            max_files=max_files,
        )

    def _load_auxiliary_models(self, checkpoints: Checkpoints) -> AuxiliaryModels:
        vad, aligner = Vad(self._create_context("vad")), None
        if checkpoint := checkpoints.aligner:
            aligner = load_aligner(checkpoint, self._create_context(checkpoint.name))
        return AuxiliaryModels(vad=vad, aligner=aligner)

    def _load_model(self, checkpoint: Checkpoint, auxiliary: AuxiliaryModels) -> Model:
        log.info("Loading %s on %s", checkpoint.name, self.memory.device.name)
        config, context = _make_model_config(self._settings), self._create_context(checkpoint.name)
        model = get_model_class(checkpoint)(checkpoint, config, context, auxiliary)
        log.info("%s steps live audio every %d ms", checkpoint.name, model.info.chunk_ms)
        return model

    def _allocate_memory(self) -> None:
        log.info("Memory plan: %s", self.memory.plan_and_allocate())
        for scope in self.memory.scopes:
            weights, state = format_bytes(scope.weight_bytes), format_bytes(scope.pool_bytes)
            log.info("Memory of %s: weights %s, state %s", scope.name, weights, state)

    def _create_context(self, name: str) -> ModelContext:
        return ModelContext(
            memory=self.memory.create_scope(name),
            profile=self._profile,
            stream_capacity=self._stream_capacity,
        )

    def _get_engine_share(self, server_limit: int) -> int:
        """Divide a limit among the engines as evenly as possible, with at least 1 for each."""
        return len(range(self._engine_index, server_limit, self._settings.engine_count)) or 1


def _link_fallback_models(models: Sequence[Model]) -> None:
    """Give each model that routes by language the first later model that can be its fallback."""
    fallback = None
    for model in reversed(models):
        if model.language_router:
            model.language_router.fallback = fallback
        fallback = model.fallback_model or fallback


def _make_model_config(settings: Settings) -> ModelConfig:
    return ModelConfig(
        chunk_ms=settings.chunk_ms,
        decoder_type=settings.head,
        precision=settings.precision,
        keyword_weight=settings.keyword_weight,
        max_tokens_per_second=settings.max_tokens_per_second,
        decode_fallback=settings.retries,
        full_padding=settings.full_window,
    )
