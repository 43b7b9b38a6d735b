"""Cuts a user's module wherever one tensor carries all that its later layers need."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fedlpl.models.random_layers import global_seed
from fedlpl.models.stages import Stage, predictions_in

# A trace fixes these functions' `training`, which the layers follow.
_DROPOUTS: dict[Any, Callable[[float], nn.Module]] = {
    nn.functional.dropout: nn.Dropout,
    nn.functional.dropout1d: nn.Dropout1d,
    nn.functional.dropout2d: nn.Dropout2d,
    nn.functional.dropout3d: nn.Dropout3d,
    nn.functional.alpha_dropout: nn.AlphaDropout,
}
_FACTORIES = {
    *(torch.arange, torch.empty, torch.eye, torch.full, torch.linspace, torch.ones, torch.zeros),
    *(torch.rand, torch.randint, torch.randn, torch.randperm, torch.tensor),
}


class _Tracer(fx.Tracer):
    """Notes which of the user's modules each value came out of, the outermost first."""

    def __init__(self, deep: bool, unpacks: bool) -> None:
        super().__init__()
        self._deep, self._unpacks = deep, unpacks
        self.names: dict[fx.Node, list[str]] = defaultdict(list)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """A model that returns an object gets its inputs alone, and gives just its predictions."""
        if not self._unpacks:
            return super().create_args_for_root(root_fn, is_module, concrete_args)
        inputs = self.create_proxy("placeholder", "inputs", (), {})
        return lambda *given: predictions_in(root_fn(*given)), [self.root, inputs]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        opaque = not self._deep and not isinstance(m, nn.Sequential)
        return opaque or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_module(m, forward, args, kwargs)
        if isinstance(result, fx.Proxy):
            self.names[result.node].insert(0, self.path_of_module(m))
        return result


def tracings(module: nn.Module, inputs: Tensor) -> Iterator[tuple[nn.Module, dict[str, Stage]]]:
    """Yield copies of the module, each with stages of its layers. A trace can be wrong."""
    with global_seed(0):
        unpacks = not isinstance(copy.deepcopy(module)(inputs.clone()), Tensor)
    for deep in (True, False):
        clone, tracer = copy.deepcopy(module), _Tracer(deep, unpacks)
        try:
            graph = tracer.trace(clone)
            _with_dropout_layers(clone, graph)
            stages = _stages(clone, graph, tracer.names, inputs)
        except Exception:  # it branches on its values, say; it still runs in one piece
            continue
        if len(stages) > 1:
            yield clone, stages


def _with_dropout_layers(root: nn.Module, graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _DROPOUTS and node.kwargs["training"]:
            root.add_module(f"_{node.name}", _DROPOUTS[node.target](node.kwargs["p"]))
            node.op, node.target, node.kwargs = "call_module", f"_{node.name}", {}


def _stages(
    root: nn.Module, graph: fx.Graph, names: dict[fx.Node, list[str]], inputs: Tensor
) -> dict[str, Stage]:
    trial = fx.Interpreter(copy.deepcopy(root), garbage_collect_values=False, graph=graph)
    trial.run(inputs.clone())
    start, *nodes = (node for node in graph.nodes if node.op != "get_attr")
    weighted = [place for place, node in enumerate(nodes) if _has_weights(root, node)]
    order = {node: place for place, node in enumerate(nodes)}
    stages: dict[str, Stage] = {}
    first, needed_until = 0, max(map(order.__getitem__, start.users))
    for place, node in enumerate(nodes[: weighted[-1]]):
        value = trial.env[node]
        by_record = isinstance(value, Tensor) and value.dim() > 1 and len(value) == len(inputs)
        if needed_until <= place >= weighted[0] and by_record and value.is_floating_point():
            aliases = [name.replace(".", "_") for name in names[node] or [node.name]]
            part = _part(root, start, nodes[first : place + 1], node)
            stages[_free(aliases[0], stages)] = Stage(part, aliases)
            start, first = node, place + 1
        needed_until = max([needed_until, *map(order.__getitem__, node.users)])
    return stages | {"output": Stage(_part(root, start, nodes[first:-1], nodes[-1].args[0]))}


def _has_weights(root: nn.Module, node: fx.Node) -> bool:
    """Whether it applies a matrix or more. A last scale or shift is part of the output layer."""
    weights = (
        list(root.get_submodule(str(node.target)).parameters()) if node.op == "call_module" else []
    )
    named = dict(root.named_parameters(remove_duplicate=False))
    weights += [named[given.target] for given in node.all_input_nodes if given.target in named]
    return any(weight.dim() > 1 for weight in weights)


def _part(root: nn.Module, start: fx.Node, nodes: Sequence[fx.Node], end: Any) -> nn.Module:
    graph = fx.Graph()
    copies = {start: graph.placeholder("inputs")}

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies[node]

    for node in nodes:
        copied(node)
    graph.output(copied(end))
    _follow_the_inputs(graph, copies[start])
    return fx.GraphModule(root, graph)


def _follow_the_inputs(graph: fx.Graph, inputs: fx.Node) -> None:
    """Have the graph make its tensors on its inputs' device.

    The trace ran on the CPU, and wrote that wherever the model asked where its weights are.
    """
    with graph.inserting_after(inputs):
        device = graph.call_function(getattr, (inputs, "device"))

    def moved(argument: Any) -> Any:
        return device if isinstance(argument, torch.device) else argument

    for node in graph.nodes:
        node.args = tuple(map(moved, node.args))
        node.kwargs = {name: moved(value) for name, value in node.kwargs.items()}
        if node.target in _FACTORIES and node.kwargs.get("device") is None:
            node.update_kwarg("device", device)
    if not device.users:
        graph.erase_node(device)


def _free(name: str, taken: dict[str, Stage]) -> str:
    """Return an unused name: a layer that is called twice is `name`, then `name_2`."""
    names = (name if count == 1 else f"{name}_{count}" for count in range(1, len(taken) + 3))
    return next(n for n in names if n not in (*taken, "output") and not hasattr(nn.Sequential(), n))
