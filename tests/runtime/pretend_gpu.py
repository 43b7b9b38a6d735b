"""A device that computes on the CPU, but refuses what a GPU would: a tensor left on the host.

Meta and fake tensors hold no values, so no whole run gets through on them. Here a tensor is on the
host if it was made without a device, came from NumPy, or was fetched with `.cpu()`. It also
refuses a matrix product that torch's settings would let a GPU round to TF32.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
_FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn"}
_FACTORIES |= {"randperm", "tensor", "zeros"}
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type", "__set__"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "bmm", "mm"}


class StrayTensorError(AssertionError):
    pass


class Generator(torch.Generator):
    def __init__(self, device="cpu"):
        self.on_device = device == DEVICE


def _on_device(tensor):
    storage = tensor.untyped_storage()
    return getattr(storage, "on_device", None)


def _placed(value, on_device):
    for tensor in tree_leaves(value):
        if isinstance(tensor, torch.Tensor) and _on_device(tensor) is None:
            tensor.untyped_storage().on_device = on_device
    return value


def _where(tensor):
    """None for one whose making was not seen, such as a gradient inside autograd."""
    known = _on_device(tensor)
    from_numpy = not tensor.untyped_storage().resizable()
    return False if known is None and from_numpy else known


def flatten_as_cudnn_does(layer):
    """What `RNNBase.flatten_parameters` does on a GPU: it reads addresses and moves weights."""
    for weight in layer._flat_weights:
        weight.data_ptr()
        weight.data = weight.data.clone()


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        if function == torch.Tensor.device.__get__:
            return DEVICE if _where(args[0]) is not False else torch.device("cpu")
        named = [leaf == DEVICE for leaf in leaves if isinstance(leaf, torch.device)]
        if name == "to" and len(tensors) == 2:
            named = [_where(tensors[1]) is not False]
        if name in ("to", "cpu") and (named or name == "cpu"):
            moved, there = function(*args, **kwargs), any(named)
            return moved if _where(moved) is there else _placed(moved.clone(), there)
        places = {_where(tensor) for tensor in tensors if tensor.dim()} - {None}
        if name in ("numpy", "__array__") and True in places:
            raise StrayTensorError("NumPy was given a tensor that is on the device")
        indexed_from_device = name == "__getitem__" and _where(args[0]) is False and True in places
        if (len(places) > 1 and name not in _MAY_MIX) or indexed_from_device:
            raise StrayTensorError(f"{name} got tensors on the host and on the device")
        if named or name in _FACTORIES:
            there = any(named)
        else:
            there = True if True in map(_where, tensors) else next(iter(places), None)
        generators = [leaf for leaf in leaves if isinstance(leaf, Generator)]
        if there is not None and any(each.on_device != there for each in generators):
            raise StrayTensorError(f"{name} got a generator of another device")
        if there and name in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            raise AssertionError(f"{name} would be rounded to TF32")
        return _placed(function(*args, **kwargs), there)
