"""A device that is not the CPU, without hardware. Importing it changes torch for good, so it gets a process of its own.

Its tensors refuse to meet the CPU's, as a GPU's do, and it counts transfers and the times that the host would wait.
"""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
DEVICE = torch.device("standin", 0)
aten = torch.ops.aten

counts = Counter()
_recording = []
_READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnDevice(torch.Tensor):
    """Its memory is the CPU's, but it says otherwise."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        return torch.Tensor._make_subclass(cls, values, dispatch_device=True, device_for_backend_keys=DEVICE)

    def __init__(self, values):
        pass

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return DEVICE if operator is torch.ops.prim.device.default else _run(operator, *args, **kwargs or {})


def _on_cpu(value):
    if isinstance(value, OnDevice):
        with torch._C._DisableTorchDispatch():
            layout = value.untyped_storage(), value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype).set_(*layout)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run(operator, *args, **kwargs):
    kind, leaves = operator.overloadpacket, tree_leaves((args, kwargs))
    hosts = [leaf for leaf in leaves if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.dim()]
    to_host = kwargs.get("device") == torch.device("cpu") or (kind is aten.copy_ and not isinstance(args[0], OnDevice))
    to_device = kind is aten.copy_ and not isinstance(args[1], OnDevice)
    by_mask = kind in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    if hosts and kind is not aten.copy_ and not (kind in _INDEXING and isinstance(args[0], OnDevice)):
        raise RuntimeError(f"{operator} got tensors on both {DEVICE} and the CPU")
    counts["transfers"] += to_device
    is_blocking = (to_device and not any(args[2:]) and not kwargs.get("non_blocking")) or (hosts and not to_device)
    if to_host or kind in _READS or by_mask or is_blocking:
        counts["waits"] += 1
        if _recording:
            raise RuntimeError(f"{operator} waits for the device while a graph is recorded")

    plain_args, plain_kwargs = tree_map(_on_cpu, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    if _recording:
        _recording[-1].append((operator, plain_args, plain_kwargs, result))
    originals = dict(zip(map(id, tree_leaves((plain_args, plain_kwargs))), leaves, strict=True))

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in originals and operator._schema.is_mutable:
            original = originals[id(value)]
            if torch.Tag.inplace_view in operator.tags:
                with torch._C._DisableTorchDispatch():
                    aten.as_strided_(original, value.shape, value.stride(), value.storage_offset())
            return original
        return value if to_host else OnDevice(value)

    return tree_map(wrap, result)


_library = torch.library.Library("aten", "IMPL")
for _factory in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m, aten.linspace.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    _library.impl(_factory, lambda *args, _factory=_factory, **kwargs: _run(_factory, *args, **kwargs), "PrivateUse1")
# `torch.tensor(..., device=...)` copies beneath the reach of `__torch_dispatch__`.
_library.impl(aten._copy_from.default, lambda source, to, *_: _run(aten.copy_.default, to, source), "PrivateUse1")


def _autocast(operator):
    def narrowed(*args):
        dtype = torch.get_autocast_dtype("standin")
        with torch.autocast("standin", enabled=False):
            return operator(*(value.to(dtype) if torch.is_tensor(value) else value for value in args))

    return narrowed


_others = torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _product in (aten.linear.default, aten.bmm.default):
    _library.impl(_product, _autocast(_product), "AutocastPrivateUse1")


class Recorder:
    """As CUDA graphs do, it replays the same operators on the same memory, and none of the Python between them."""

    graphs = 0

    def record(self, work):
        Recorder.graphs += 1
        _recording.append(calls := [])
        try:
            result = work()
        finally:
            _recording.pop()

        def replay():
            for operator, args, kwargs, kept in calls:
                fresh = operator(*args, **kwargs)
                if not (operator.is_view or operator._schema.is_mutable or operator is aten._unsafe_view.default):
                    for old, new in zip(tree_leaves(kept), tree_leaves(fresh), strict=True):
                        if old is not None:
                            old.copy_(new)

        return replay, result
