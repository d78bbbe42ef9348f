"""Watch what torch dispatches, and stand in for a CUDA graph where there is no GPU."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "is_nonzero"}
_NOT_KERNELS = {"_unsafe_view", "empty", "empty_like", "new_empty", "empty_strided", "detach_", "unsqueeze_"}


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Operators(TorchDispatchMode):
    """The names of the operators that would be kernels on a GPU: no views, and ``rms_norm`` as one.

    ``reads`` counts how often the host asks for a tensor's values.
    """

    def __init__(self):
        super().__init__()
        self.names, self.reads, self._patches = [], 0, []

    def __enter__(self):
        def rms_norm(*args, own=torch.nn.functional.rms_norm):
            before = len(self.names)
            result = own(*args)
            self.names[before:] = ["rms_norm"]
            return result

        def counted(own):
            def read(tensor, *args, **options):
                self.reads += 1
                return own(tensor, *args, **options)

            return read

        self._patches = [patch.object(torch.nn.functional, "rms_norm", rms_norm)]
        self._patches += [
            patch.object(torch.Tensor, name, counted(getattr(torch.Tensor, name))) for name in ("tolist", "numpy")
        ]
        for each in self._patches:
            each.start()
        return super().__enter__()

    def __exit__(self, *error):
        for each in self._patches:
            each.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        by_mask = name == "index" and any(index.dtype == torch.bool for index in tensors(args[1]))
        self.reads += name in READS or by_mask
        if not func.is_view and name not in _NOT_KERNELS and func.namespace != "profiler":
            self.names.append(name)
        return func(*args, **(kwargs or {}))


class TapedGraph(Operators):
    """As a CUDA graph, a capture changes nothing, and a replay repeats its operators on the same memory.

    No Python of the step runs in a replay. So a step that depends on the host, or that swaps a buffer, goes wrong.
    """

    def capture_begin(self, pool, capture_error_mode):
        self.tape, self.replays, self._saved, self._made = [], 0, [], set()
        self.__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        writes = func._schema.is_mutable
        if writes and address(args[0]) not in self._made:
            self._saved.append((args[0], args[0].clone()))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # A tensor that is made from Python's values would be copied from the host. A single number is not.
        if self.reads or (func is torch.ops.aten.lift_fresh.default and result.ndim):
            raise RuntimeError(f"operation not permitted when stream is capturing: {func}\nand a long hint")
        if writes or not {address(each) for each in tensors(result)} <= {address(each) for each in tensors(args)}:
            self.tape.append((func, args, kwargs or {}, [] if writes else tensors(result)))
            self._made |= {address(each) for each in self.tape[-1][-1]}
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, before in reversed(self._saved):
            tensor.copy_(before)
        if self.reads:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        self.replays += 1
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, outputs in self.tape:
                for output, fresh in zip(outputs, tensors(func(*args, **kwargs)), strict=False):
                    output.copy_(fresh)

    def pool(self):
        return (0, 0)


def tape_graphs(monkeypatch):
    """Makes the fast decoder take the CPU for a CUDA device. Returns the list that the graphs will be added to."""
    from s2strain.generation import graphs

    made, stream = [], SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(graphs, "_side_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(TapedGraph()) or made[-1])
    return made
