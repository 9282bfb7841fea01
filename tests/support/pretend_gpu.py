"""A second device for machines without a GPU, so that CI catches a tensor in the wrong place.

Its tensors hold ordinary CPU values. As with CUDA, they cannot be mixed with CPU tensors, drawn
from a CPU generator or read as arrays. It knows nothing of real kernels, autocast or pinned memory.
"""

import contextlib
import functools
import sys
import threading

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from fedgant.common.models import devices

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_thread = threading.local()
_kernels = []


def install(largest_tensor=sys.maxsize):
    """Makes it the only GPU of this process, for good. A larger tensor finds its memory full."""
    _setup_privateuseone_for_python_backend("pretend")
    gpu = torch.device("pretend", 0)
    GpuTensor.DEVICE, GpuTensor.LARGEST = gpu, largest_tensor
    _kernels.append(kernels := torch.library.Library("aten", "IMPL"))
    for creator in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
        kernels.impl(creator, functools.partial(_run, creator), "PrivateUse1")
    kernels.impl("_copy_from", lambda source, target, *_: _copy(source, target), "PrivateUse1")
    devices._cuda_gpus = lambda: [gpu]
    torch.accelerator.device_index = _current
    torch.Tensor.cuda = _to_current_gpu


@contextlib.contextmanager
def _current(index):
    before, _thread.index = getattr(_thread, "index", None), index
    try:
        yield
    finally:
        _thread.index = before


def _to_current_gpu(tensor):
    assert getattr(_thread, "index", None) == 0, "on a host with several, this would be another GPU"
    return tensor.to(GpuTensor.DEVICE)


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.nbytes > cls.LARGEST:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=cls.DEVICE)
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"GpuTensor({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation is aten.copy_.default:
            return _copy(args[1], args[0])
        # CUDA lets the indices be on the CPU.
        is_indexed = operation.overloadpacket in _INDEXING and isinstance(args[0], cls)
        for value in pytree.tree_leaves((args[2:] if is_indexed else args, kwargs)):
            is_on_cpu = isinstance(value, torch.Tensor) and value.is_cpu and value.ndim
            if is_on_cpu or isinstance(value, torch.Generator):
                raise RuntimeError(f"{operation} got tensors of two devices")
        return _run(operation, *args, **kwargs or {})


def _copy(source, target):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def _run(operation, *args, **kwargs):
    stays = (kwargs.get("device") or GpuTensor.DEVICE).type != "cpu"
    on_cpu = kwargs | {"device": devices.CPU} if "device" in kwargs else kwargs
    inner, named = pytree.tree_map_only(GpuTensor, lambda tensor: tensor.held, (args, on_cpu))
    result = operation(*inner, **named)
    returns = operation._schema.returns
    if returns and returns[0].alias_info and returns[0].alias_info.is_write:
        return kwargs.get("out", args[0])
    return pytree.tree_map_only(torch.Tensor, GpuTensor, result) if stays else result
