"""The outputs of a model's inner layers, as `torchvision.models.feature_extraction` gives them, but found by hooks."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..module import Module

Nodes = Sequence[str] | Mapping[str, str] | None


class _HasAll(BaseException):
    """Ends the model's `forward`, whose remaining layers nobody needs."""


class FeatureExtractor(Module):
    """What `create_feature_extractor` makes. It shares the model's members, under their own names."""

    def __init__(self, model: Module, train_nodes: Mapping[str, str], eval_nodes: Mapping[str, str]) -> None:
        super().__init__()
        vars(self)["_model"] = model  # not as a child, which would lengthen every key
        self._wanted = [{key: _call_of(model, node) for node, key in own.items()} for own in (eval_nodes, train_nodes)]
        for name, member in (*model.named_children(), *model.named_parameters(recurse=False)):
            setattr(self, name, member)
        self.training = model.training

    def train(self, mode: bool = True) -> Any:
        self._model.train(mode)
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._model._apply(*args, **kwargs)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        wanted = self._wanted[self.training]
        outputs: dict[Module, list] = {}

        def keep(layer: Module, inputs: tuple, output: Any) -> None:
            outputs[layer].append(output)
            for key, (own, call) in layers.items():
                if own is layer and len(outputs[layer]) == call + 1:
                    found[key] = output
            if len(found) == len(wanted):
                raise _HasAll

        layers = {key: (self._model.get_submodule(name), call) for key, (name, call) in wanted.items()}
        found: dict[str, Any] = {}
        with contextlib.ExitStack() as hooks, contextlib.suppress(_HasAll):
            for layer in {layer for layer, _ in layers.values()}:
                outputs[layer] = []
                hooks.callback(layer.register_forward_hook(keep).remove)
            self._model(*args, **kwargs)
        if missing := wanted.keys() - found.keys():
            raise ValueError(f"create_feature_extractor: the model has not called the layers for {sorted(missing)}")
        return found


def _call_of(model: Module, node: str) -> tuple[str, int]:
    """A submodule's name, and how many of its calls come before the one that a node stands for."""
    names = {name for name, _ in model.named_modules(remove_duplicate=False)}
    if node in names:
        return node, 0
    if (numbered := re.fullmatch(r"(.+)_(\d+)", node)) and numbered[1] in names:
        return numbered[1], int(numbered[2])
    raise ValueError(f"create_feature_extractor: {node!r} is no submodule; ops such as 'add' cannot be named here")


def create_feature_extractor(
    model: Module,
    return_nodes: Nodes = None,
    train_return_nodes: Nodes = None,
    eval_return_nodes: Nodes = None,
    tracer_kwargs: Any = None,
    suppress_diff_warning: bool = False,
) -> FeatureExtractor:
    """A module that runs `model` as far as the named submodules, and returns a dict of their outputs.

    A mapping gives each output another key. "relu_1" names the second call of "relu". Nothing is traced, so the last
    two options have no use.
    """
    chosen = [own if return_nodes is None else return_nodes for own in (train_return_nodes, eval_return_nodes)]
    if not all(chosen) or (return_nodes is not None and (train_return_nodes or eval_return_nodes)):
        raise ValueError("create_feature_extractor: give return_nodes, or train_return_nodes and eval_return_nodes")
    named: Any = [nodes if isinstance(nodes, Mapping) else {node: node for node in nodes or ()} for nodes in chosen]
    return FeatureExtractor(model, *named)


def get_graph_node_names(model: Module, *args: Any, **kwargs: Any) -> Any:
    """Raises, since nothing is traced."""
    raise NotImplementedError("there is no graph of nodes: create_feature_extractor takes names from named_modules()")
