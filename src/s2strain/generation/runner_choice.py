"""Chooses how an adapter's steps are run, from the device, the model and the options."""

from ..backends import Backend
from ..logs import LogOnce
from ..models import ModelAdapter, NotApplicable
from ..models.eligibility import check_hooks_exist
from ..models.wrappers import is_overridden
from ..upstream.hooks import Feature
from ..upstream.internals import has_accelerate_hook, runs_hub_kernel
from . import graphs
from .fixed_processors import check_fixed_shapes
from .plan import GenerationPlan
from .step_runner import LazyRunner, StepRunner, VectorisedRunner


def choose_step_runner(adapter: ModelAdapter, backend: Backend, log_once: LogOnce, cuda_graphs: bool) -> StepRunner:
    device = adapter.model.device
    if backend.fixed_shapes:
        return LazyRunner(backend.flush)
    if cuda_graphs and graphs.has_graphs(device):
        try:
            _check_replayable(adapter)
        except NotApplicable as reason:
            return _without_graphs(reason, log_once)
        return graphs.GraphRunner(device, log_once)
    return VectorisedRunner() if device.type == "cpu" else StepRunner()


def runner_for_plan(runner: StepRunner, plan: GenerationPlan, log_once: LogOnce) -> StepRunner:
    """``runner``, unless it replays graphs and cannot go on doing so."""
    if not isinstance(runner, graphs.GraphRunner):
        return runner
    try:
        check_fixed_shapes(plan)
    except NotApplicable as reason:
        return _without_graphs(reason, log_once)
    return StepRunner() if runner.failed else runner


def _check_replayable(adapter: ModelAdapter) -> None:
    """Not a user's code, which a replay would skip, nor layers that may read the device."""
    check_hooks_exist(Feature.CUDA_GRAPHS)
    for module in (*adapter.model.get_decoder().modules(), *adapter.head.modules()):
        is_users = is_overridden(module, "forward") and not runs_hub_kernel(module)
        if is_users or has_accelerate_hook(module):
            raise NotApplicable(f"{type(module).__name__} has a forward of its own")


def _without_graphs(reason: NotApplicable, log_once: LogOnce) -> StepRunner:
    log_once.info(f"The fast decoder runs without CUDA graphs: {reason}.")
    return StepRunner()
