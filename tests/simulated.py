"""A simulated GPU, `sim`, for a process of its own. Importing this registers it with torch.

Its tensors are torch's own, on the PrivateUse1 backend, and lie in host memory where the CPU's
kernels work on them. It refuses what CUDA or Apple's GPUs refuse: mixed devices, float64, and any
traffic with the host during a capture. `torch.sim` has the part of `torch.cuda` that we use.
A graph repeats the recorded kernels on the recorded memory, and the capture itself changes nothing.
"""

import collections
import contextlib
import ctypes
import types

import torch
from torch.utils import dlpack
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
counts = collections.Counter()
"""`launches` of kernels and graphs, `uploads`, and `waits` of the host for the device."""
_DLPACK_CPU, _DLPACK_OTHER = 1, 12
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex"
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_generator = torch.Generator()
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, kind):
    """The same memory as another device's."""
    capsule = dlpack.to_dlpack(tensor)
    (ctypes.c_int32 * 2).from_address(_pointer(capsule, b"dltensor") + 8)[:] = kind, 0
    return torch._C._from_dlpack(capsule)


def _host(tensor):
    return tensor if tensor.is_cpu else _relabelled(tensor, _DLPACK_CPU)


def _device(tensor):
    if tensor.dtype == torch.float64:
        raise TypeError("The simulated device has no float64.")
    return _relabelled(tensor, _DLPACK_OTHER)


def _talk_to_host(what, waits=True):
    if Graph.capturing:
        raise RuntimeError(f"{what} is not permitted during a capture.")
    counts["waits"] += waits


@contextlib.contextmanager
def _own_generator():
    host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _run(operator, args, kwargs):
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with _own_generator() if is_random else contextlib.nullcontext(), torch.no_grad():
        return operator(*args, **kwargs)


def _launch(operator, args, kwargs, written):
    if Graph.capturing:
        Graph.capturing.before += [(tensor, tensor.clone()) for tensor in written if tensor.numel()]
    result = _run(operator, args, kwargs)
    if Graph.capturing:
        Graph.capturing.kernels.append((operator, args, kwargs, () if written else result))
    else:
        counts["launches"] += 1
    return result


def _kernel(operator, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    indices = [x for x in args[1] if x is not None] if operator in _INDEXING else []
    for tensor in (x for x in tensors if x.is_cpu and x.ndim):
        if not any(tensor is index for index in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}.")
        _talk_to_host("An index on the host")
    if indices and args[0].is_cpu:
        raise RuntimeError("Indices must be on the device of the indexed tensor, or on the host.")
    masks = any(index.dtype == torch.bool for index in indices)
    if masks or (not indices and _READING.intersection(operator.tags)):
        _talk_to_host(f"Reading a value ({operator})")
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    outs = [
        given.get(argument.name)
        for argument in operator._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    outs = [x for x in tree_leaves(outs) if x is not None]
    if any(out.is_cpu for out in outs):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}.")
    on_host = {
        id(x): _host(x) if x.numel() else x.new_empty(x.shape, device="cpu") for x in tensors
    }
    args, kwargs = tree_map_only(torch.Tensor, lambda x: on_host[id(x)], (args, kwargs))
    kwargs = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
    result = _launch(operator, args, kwargs, [on_host[id(out)] for out in outs])
    originals = {id(on_host[id(out)]): out for out in outs}
    for out in outs:
        if out.shape != on_host[id(out)].shape:  # the kernel has resized it
            _adopt(out, _device(on_host[id(out)]))
    return tree_map_only(
        torch.Tensor, lambda x: originals[id(x)] if id(x) in originals else _device(x), result
    )


def _adopt(tensor, other):
    layout = other.untyped_storage(), other.storage_offset(), other.shape, other.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, *layout)


def _copy(source, target, non_blocking=False):
    if target.is_cpu:
        _talk_to_host("A copy to the host")
    elif source.is_cpu:
        _talk_to_host("A copy from the host", waits=not non_blocking)
        counts["uploads"] += 1
    if target.numel():
        into = _host(target)
        _launch(aten.copy_.default, (into, _host(source)), {}, [into])
    return target


def _empty_strided(size, stride, dtype=None, **where):
    return _device(torch.empty_strided(size, stride, dtype=dtype))


def _empty(size, dtype=None, memory_format=None, **where):
    return _device(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _resize(tensor, size, memory_format=None):
    return (
        tensor if list(tensor.shape) == list(size) else _adopt(tensor, _empty(size, tensor.dtype))
    )


class Graph:
    capturing = None

    def __init__(self):
        self.kernels, self.before = [], []

    def replay(self):
        counts["launches"] += 1
        counts["replays"] += 1
        for operator, args, kwargs, outputs in self.kernels:
            found = _run(operator, args, kwargs)
            for output, value in zip(tree_leaves(outputs), tree_leaves(found), strict=False):
                if output is not None:
                    output.copy_(value)


@contextlib.contextmanager
def _capture(graph, stream=None, capture_error_mode="global"):
    Graph.capturing = graph
    try:
        yield
    finally:
        Graph.capturing = None
        for tensor, before in reversed(graph.before):
            tensor.copy_(before)


def _stream():
    return types.SimpleNamespace(wait_stream=lambda other: None)


module = types.ModuleType("torch.sim")
module.total_memory = 8 * 10**9
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    empty_cache=lambda: None,
    get_device_properties=lambda device: module,
    get_amp_supported_dtype=lambda: [torch.bfloat16],
    manual_seed=_generator.manual_seed,
    manual_seed_all=_generator.manual_seed,
    get_rng_state=lambda device=0: _generator.get_state(),
    set_rng_state=lambda state, device=0: _generator.set_state(state),
    device=contextlib.nullcontext,
    stream=contextlib.nullcontext,
    Stream=_stream,
    current_stream=_stream,
    CUDAGraph=Graph,
    graph=_capture,
)
_setup_privateuseone_for_python_backend("sim", module)
torch.autograd.set_multithreading_enabled(False)

_any, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_any.fallback(_kernel, "PrivateUse1")
_OWN = {
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "_copy_from": _copy,
    "resize_": _resize,
    "convolution_overrideable": lambda *args: _kernel(aten.convolution.default, *args),
    "convolution_backward_overrideable": lambda gradient, x, weight, *rest: _kernel(
        aten.convolution_backward.default, gradient, x, weight, weight.shape[:1], *rest
    ),
}
for _name, _function in _OWN.items():
    _aten.impl(_name, _function, "PrivateUse1")
for _name in _VIEWS.split():
    _view = getattr(aten, _name).default
    _aten.impl(_name, lambda *a, _view=_view: _view.redispatch(_CPU_KERNEL, *a), "PrivateUse1")
