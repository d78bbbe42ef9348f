"""accelerate offers FSDP and DeepSpeed only on accelerators. Both run over gloo once it believes that it has some."""

import os
from importlib import import_module
from importlib.util import find_spec

import torch

HAS_GPUS = torch.cuda.device_count() >= 2


def pretend():
    """Call before making any arguments. Changes nothing where there are GPUs."""
    if HAS_GPUS:
        return
    import transformers.training_args
    from accelerate import DistributedType, PartialState
    from torch.distributed.fsdp import _optim_utils, _unshard_param_utils

    import s2strain.arguments

    def on_the_cpu(state):
        state.device = torch.device("cpu")

    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = on_the_cpu
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    s2strain.arguments._launched_without_accelerator = lambda: False

    # FSDP1 moves what it gathers to the CPU and frees or reuses the original, which on a CPU is the same tensor.
    unshard = _unshard_param_utils._unshard_fsdp_state_params

    def in_place(module, state, writeback, rank0_only, offload_to_cpu, with_grads):
        return unshard(module, state, writeback, rank0_only, False, with_grads)

    _unshard_param_utils._unshard_fsdp_state_params = in_place
    torch.distributed.fsdp._state_dict_utils._unshard_fsdp_state_params = in_place
    unflatten = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)
    os.environ["DS_ACCELERATOR"] = "cpu"
    if find_spec("deepspeed"):
        # It would compile a kernel for collectives through shared memory.
        import_module("deepspeed.comm.torch").build_shm_op = lambda: None
