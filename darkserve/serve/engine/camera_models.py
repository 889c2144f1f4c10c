"""An engine's models, as its cameras use them."""

import threading
from concurrent.futures import Future

from darkserve.errors import DarkserveError, OptionError
from darkserve.options import DetectOptions, suggestion
from darkserve.runtime.executor import Executor
from darkserve.runtime.request import Request
from darkserve.runtime.runner import Runner
from darkserve.serve.engine.repository import Repository
from darkserve.serve.engine.status import StatusBoard
from darkserve.serve.engine.store import Store
from darkserve.serve.errors import NotReadyError
from darkserve.serve.ipc.camera_messages import Refused
from darkserve.serve.ipc.messages import Version
from darkserve.streams.cameras_file import CameraConfig
from darkserve.streams.turns import FairSemaphore, model_turn


class CameraModels:
    def __init__(self, board: StatusBoard, store: Store, repository: Repository, executor: Executor) -> None:
        self._board = board
        self._store = store
        self._repository = repository
        self._executor = executor
        self._turns: dict[str, FairSemaphore] = {}
        self._lock = threading.Lock()

    @property
    def device(self) -> str:
        return self._board.status.device

    def version(self, name: str | None) -> Version | None:
        """It is another object after each load."""
        status = self._board.models.get(name or "")
        return status.version if status else None

    def runner(self, name: str) -> Runner:
        """For what it says of the model: it holds no lease. This may wait for the model to load."""
        self._repository.require(name)
        status = self._board.models.get(name)
        if not status:
            known = self._board.models
            hint = suggestion(name, known) or f" This server has {', '.join(sorted(known)[:50])}"
            raise OptionError(f"There is no model {name!r}.{hint}")
        if not status.version:
            raise NotReadyError(f"{name} could not be loaded: {status.error}" if status.error else f"{name} is loading")
        lease = self._store.lease(name)
        runner, release = lease.result() if isinstance(lease, Future) else lease
        release()
        return runner

    def begin(self, name: str, request: Request, batch_interval: float) -> None:
        """As `Executor.begin`. The frame takes turns with the HTTP requests."""
        request.model = name
        request.live = True
        self._executor.begin([request], batch_interval)

    def turn(self, runner: Runner) -> FairSemaphore:
        """At which the cameras of one model queue."""
        with self._lock:
            return self._turns.setdefault(runner.name, model_turn(runner))

    def check(self, config: CameraConfig) -> str | Refused:
        """The name of the camera's model, or the key that keeps it from running."""
        key = "model"
        try:
            name = config.model or self._board.status.default
            if not name:
                raise OptionError(f"this server has no default model, so the camera {config.name} must name one")
            runner = self.runner(name)
            runner.require("detect")
            key = "decode"
            if config.decode == "gpu" and runner.engine.gpu_index is None:
                raise OptionError(f"decoding on the GPU needs a model on a GPU, and {name} is on {self.device}")
            options: DetectOptions = runner.defaults.updated(config.options)
            key = "classes"
            runner.labels.allowed(options.classes)
            key = "then_classes"
            runner.check_options(options)
            key = "then"
            if options.then:
                self.runner(options.then).check_follows(name, options, same=options.then == name)
            elif any(option.startswith("then_") for option in config.options):
                raise OptionError("the then_ keys are for a second model. Name one with then")
        except DarkserveError as error:
            return Refused(key, str(error))
        return name
