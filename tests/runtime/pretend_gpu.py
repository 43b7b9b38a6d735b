"""A device that computes on the CPU, but refuses what a GPU would: a tensor left on the host.

Meta and fake tensors hold no values, so no whole run gets through on them. Here a tensor is on the
device only if it was seen to be sent there, or was made from one that is. All others are on the
host, whenever and on whichever thread they were made. It also refuses a matrix product that torch's
settings would let a GPU round to TF32.
"""

import threading
import traceback
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedlpl.runtime import devices

DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "is_set_to", "_parse_to"}
_MAY_MIX |= {"view_as", "expand_as", "reshape_as"}  # which take only the other's shape
_FROM_DATA = {"tensor", "new_tensor"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "bmm", "mm"}


class StrayTensorError(AssertionError):
    pass


class Generator(torch.Generator):
    def __init__(self, device="cpu"):
        self.on_device = device == DEVICE

    @property
    def device(self):
        return DEVICE if self.on_device else HOST


def _leaves(value):
    if isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _tensors(value):
    return [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return vars((tensor._values() if tensor.is_sparse else tensor).untyped_storage())


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        return _storage(tensor).setdefault("on_device", False)


def _placed(value, there):
    """Note where its new tensors are. A view is where its base is."""
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(value):
            _storage(tensor).setdefault("on_device", there)
    return value


def flatten_as_cudnn_does(layer):
    """What `RNNBase.flatten_parameters` does on a GPU: it reads addresses and moves weights."""
    for weight in layer._flat_weights:
        weight.data_ptr()
        weight.data = weight.data.clone()


class _Backward(TorchDispatchMode):
    """Puts all that autograd makes on the device, since a function mode cannot see in there."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _placed(function(*args, **kwargs or {}), True)


class PretendGpu(TorchFunctionMode):
    """`sent` and `fetched` list the sizes of all that went to the device, and came back."""

    def __init__(self):
        super().__init__()
        self.sent, self.fetched, self.refused = [], [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        try:
            return self._call(function, args, kwargs or {})
        except StrayTensorError:
            self.refused.append("".join(traceback.format_stack(limit=6)))
            raise

    def _call(self, function, args, kwargs):
        name = function.__name__
        leaves = list(_leaves(args[:1] if name == "__deepcopy__" else (args, kwargs)))
        tensors = _tensors(leaves)
        if any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        places = [on_device(tensor) for tensor in tensors]
        if function == torch.Tensor.device.__get__:
            return DEVICE if places[0] else HOST
        named = [leaf == DEVICE for leaf in leaves if isinstance(leaf, torch.device)]
        if name == "cpu" or any(leaf == "cpu" for leaf in leaves if isinstance(leaf, str)):
            named = [False]
        if name in ("to", "cpu", "type_as", "as_tensor") and isinstance(args[0], torch.Tensor):
            there = (named or places)[-1]
            # Torch would copy a tensor that is on the device already, as it has no such index.
            plain = [HOST if isinstance(x, torch.device) else x for x in args]
            return self._moved(function(*plain, **kwargs), args[0], there)
        if name == "copy_" and places[0] != places[-1]:
            (self.sent if places[0] else self.fetched).append(tensors[-1].numel())
        if name in ("numpy", "__array__") and places[0]:
            raise StrayTensorError("NumPy was given a tensor that is on the device")
        there = any(named or places[: 1 if name == "new_tensor" else None])
        there &= name != "tensor" or bool(named)
        if any(places) and _strays(name, args, tensors):
            raise StrayTensorError(f"{name} got tensors on the host and on the device")
        generators = [leaf for leaf in leaves if isinstance(leaf, _ANY_GENERATOR)]
        if any(getattr(each, "on_device", False) != there for each in generators):
            raise StrayTensorError(f"{name} got a generator of another device")
        if there and name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            raise AssertionError(f"{name} would be rounded to TF32")
        with _Backward() if there and name in ("grad", "backward") else nullcontext():
            return _placed(function(*args, **kwargs), there)

    def _moved(self, result, source, there):
        if there != on_device(source):
            (self.sent if there else self.fetched).append(source.numel())
            result = result.clone()
        return _placed(result, there)


def _strays(name, args, tensors):
    """A GPU takes numbers and indices from the host, and copies into a slice from anywhere."""
    if name in ("__getitem__", "__setitem__"):
        indices = [index for index in _tensors(args[1]) if index.dim()]
        if not on_device(args[0]) and any(map(on_device, indices)):
            return True
        if not (indices and any(map(on_device, tensors := [args[0], *_tensors(args[2:])]))):
            return False
    if name in _MAY_MIX or name in _FROM_DATA:
        return False
    if name in ("cat", "stack", "grad"):
        return not all(map(on_device, tensors))
    writes = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return any(not on_device(x) and (x.dim() or (writes and x is args[0])) for x in tensors)


_ANY_GENERATOR = torch.Generator


@contextmanager
def pretended():
    """Give fedlpl this device as its one GPU, on this thread and on all that are started."""
    mode, start = PretendGpu(), threading.Thread.start

    def start_inside(thread):
        def run(work=thread.run):
            with mode:
                work()

        thread.run = run
        start(thread)

    with (
        mock.patch.multiple(devices, GPU=DEVICE, _gpus_seen=lambda: 1),
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(threading.Thread, "start", start_inside),
        mode,
    ):
        yield mode
    # A fast path that fails is left for a slow one, and a failed run is only listed.
    assert not mode.refused, f"a refusal was swallowed:\n{mode.refused[0]}"
