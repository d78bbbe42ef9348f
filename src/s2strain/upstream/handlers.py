"""accelerate's handlers, for a process whose ranks are threads."""

from accelerate import utils
from accelerate.utils import KwargsHandler

from ..types import Options

# The others are for fp8 and for profiling, and some need a library to be built.
_HANDLERS = (
    utils.AutocastKwargs,
    utils.DistributedDataParallelKwargs,
    utils.GradScalerKwargs,
    utils.GradientAccumulationPlugin,
    utils.InitProcessGroupKwargs,
    utils.TorchDynamoPlugin,
)


def find_defaults_once() -> None:
    """Call before the threads start.

    ``to_kwargs`` empties the environment to find a handler's defaults, as every ``Accelerator`` is built. Another
    thread then misses variables, puts back the empty environment, or crashes in ``getenv``.
    """
    with utils.clear_environment():
        defaults = {handler: handler().to_dict() for handler in _HANDLERS}
    stock = KwargsHandler.to_kwargs

    def to_kwargs(self: KwargsHandler) -> Options:
        own = defaults.get(type(self))
        if own is None:
            return stock(self)
        return {name: value for name, value in self.to_dict().items() if value != own[name]}

    KwargsHandler.to_kwargs = to_kwargs
