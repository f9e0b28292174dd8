"""A simulated GPU, `sim`, for a process of its own. Importing this registers it with torch.

Its tensors are torch's own, on the PrivateUse1 backend, and lie in host memory where the CPU's
kernels work on them. It refuses what CUDA or Apple's GPUs refuse: mixed devices, float64, and any
traffic with the host during a capture. `torch.sim` has the part of `torch.cuda` that we use.
A graph repeats the recorded kernels on the recorded memory, and the capture itself changes nothing.
"""

import collections
import contextlib
import ctypes
import functools
import types

import torch
from torch.utils import dlpack
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
counts = collections.Counter()
"""`launches` of kernels and graphs, `uploads`, and `waits` of the host for the device."""
_DLPACK_CPU, _DLPACK_OTHER = 1, 12
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex"
_INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_Device = ctypes.c_int32 * 2
_generator = torch.Generator()
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, kind):
    """The same memory as another device's."""
    capsule = dlpack.to_dlpack(tensor)
    _Device.from_address(_pointer(capsule, b"dltensor") + 8)[:] = kind, 0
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
    if not _traits(operator)[1]:
        return operator(*args, **kwargs)
    with _own_generator():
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


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, part) for part in value)
    return function(value) if isinstance(value, torch.Tensor) else value


@functools.cache
def _traits(operator):
    """Whether it reads a value or draws one, and the places and names of what it writes to."""
    arguments = enumerate(operator._schema.arguments)
    written = [(i, x.name) for i, x in arguments if x.alias_info and x.alias_info.is_write]
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return bool(_READING.intersection(operator.tags)), is_random, written


def _kernel(operator, *args, **kwargs):
    tensors, (reads, _, written) = _tensors([*args, *kwargs.values()]), _traits(operator)
    indices = _tensors(args[1]) if operator.overloadpacket in _INDEXING else []
    outs = _tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in written])
    for tensor in (x for x in tensors if x.is_cpu and (x.ndim or _among(x, outs))):
        if not _among(tensor, indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}.")
        _talk_to_host("An index on the host")
    if any(index.dtype == torch.bool for index in indices) or (reads and not indices):
        _talk_to_host(f"Reading a value ({operator})")
    hosts = {id(x): _host(x) if x.numel() else x.new_empty(x.shape, device="cpu") for x in tensors}
    args, values = _mapped(lambda x: hosts[id(x)], (args, list(kwargs.values())))
    kwargs = dict(zip(kwargs, values, strict=True)) | {k: "cpu" for k in kwargs if k == "device"}
    result = _launch(operator, args, kwargs, [hosts[id(out)] for out in outs])
    originals = {id(hosts[id(out)]): out for out in outs}
    for out in outs:
        if out.shape != hosts[id(out)].shape:  # the kernel has resized it
            _adopt(out, _device(hosts[id(out)]))
    return _mapped(lambda x: originals[id(x)] if id(x) in originals else _device(x), result)


def _among(tensor, others):
    return any(tensor is other for other in others)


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

    @torch.no_grad()
    def replay(self):
        counts["launches"] += 1
        counts["replays"] += 1
        for operator, args, kwargs, outputs in self.kernels:
            found = _run(operator, args, kwargs)
            for output, value in zip(_tensors(outputs), _tensors(found), strict=False):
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


def _deep_copy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """Torch's would allocate a bare storage, which a backend in Python cannot."""
    if tensor.device.type != "sim":
        return usual(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


torch.Tensor.__deepcopy__ = _deep_copy


class _Generator(torch.Generator):
    """The kernels are the CPU's, and so are their generators."""

    def __new__(cls, device="cpu", make=torch.Generator):
        return make("cpu" if torch.device(device).type == "sim" else device)


torch.Generator = _Generator
