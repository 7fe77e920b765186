"""Trees under the names of `torch.utils._pytree`, with a `TreeSpec` that stands for a tree's form.

Here a container is known by its exact class, so an unregistered subclass of `dict` is a leaf. A registered class is a
container for the transforms too, such as `vmap` and `grad`.
"""

import dataclasses
import itertools
import operator
from collections import ChainMap, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from autodiff.trees import REGISTERED, Container, attributes

PyTree: TypeAlias = Any
Context: TypeAlias = Any
IsLeaf: TypeAlias = Callable[[Any], bool] | None


class SequenceKey(NamedTuple):
    """A step of a path, by position."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"

    def get(self, sequence: Any) -> Any:
        """The branch that this step leads to."""
        return sequence[self.idx]


class MappingKey(NamedTuple):
    """A step of a path, by key."""

    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, mapping: Any) -> Any:
        """The branch that this step leads to."""
        return mapping[self.key]


class GetAttrKey(NamedTuple):
    """A step of a path, by attribute."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, holder: Any) -> Any:
        """The branch that this step leads to."""
        return getattr(holder, self.name)


def _dict_flatten(mapping: Any) -> tuple[list, Context]:
    return list(mapping.values()), list(mapping.keys())


def _dict_flatten_with_keys(mapping: Any) -> tuple[list, Context]:
    return [(MappingKey(key), value) for key, value in mapping.items()], list(mapping.keys())


def _dict_unflatten(values: Iterable, keys: Context) -> dict:
    return dict(zip(keys, values, strict=True))


def _sequence(context_of: Callable, join: Callable) -> Container:
    def with_keys(items: Any) -> tuple[list, Context]:
        keys = map(GetAttrKey, items._fields) if hasattr(items, "_fields") else map(SequenceKey, itertools.count())
        return list(zip(keys, items, strict=False)), context_of(items)

    return Container(lambda items: (list(items), context_of(items)), join, with_keys)


_STANDARD: dict[Any, Container] = {
    list: _sequence(lambda _: None, lambda items, _: list(items)),
    tuple: _sequence(lambda _: None, lambda items, _: tuple(items)),
    namedtuple: _sequence(type, lambda items, cls: cls(*items)),
    deque: _sequence(operator.attrgetter("maxlen"), deque),
    dict: Container(_dict_flatten, _dict_unflatten, _dict_flatten_with_keys),
    OrderedDict: Container(_dict_flatten, lambda *parts: OrderedDict(_dict_unflatten(*parts)), _dict_flatten_with_keys),
    defaultdict: Container(
        lambda mapping: (list(mapping.values()), [mapping.default_factory, list(mapping)]),
        lambda values, context: defaultdict(context[0], _dict_unflatten(values, context[1])),
        _dict_flatten_with_keys,
    ),
}
SUPPORTED_NODES = ChainMap(REGISTERED, _STANDARD)


def register_pytree_node(
    cls: type,
    flatten_fn: Callable,
    unflatten_fn: Callable,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Callable | None = None,
    from_dumpable_context: Callable | None = None,
    flatten_with_keys_fn: Callable | None = None,
) -> None:
    """Make a class a container. `flatten_fn(x)` gives (branches, context), and `unflatten_fn` takes those two.

    The options for writing a `TreeSpec` to a file have no use here.
    """
    if cls in SUPPORTED_NODES:
        raise ValueError(f"{cls} is already registered as pytree node")
    REGISTERED[cls] = Container(flatten_fn, unflatten_fn, flatten_with_keys_fn)


_register_pytree_node = register_pytree_node


def register_dataclass(cls: Any, *, serialized_type_name: str | None = None) -> None:
    """Make a dataclass a container of those of its fields that are not None."""
    names = [field.name for field in dataclasses.fields(cls) if field.init]

    def flatten(instance: Any) -> tuple[list, Context]:
        return _dict_flatten({name: value for name, value in attributes(instance, names).items() if value is not None})

    def with_keys(instance: Any) -> tuple[list, Context]:
        values, present = flatten(instance)
        return list(zip(map(GetAttrKey, present), values, strict=True)), present

    def unflatten(values: Iterable, present: Context) -> Any:
        return cls(**dict.fromkeys(names) | _dict_unflatten(values, present))

    register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)


def _get_node_type(tree: PyTree) -> Any:
    is_named = isinstance(tree, tuple) and hasattr(tree, "_fields") and type(tree) not in REGISTERED
    return namedtuple if is_named else type(tree)


def _container(tree: PyTree, is_leaf: IsLeaf) -> Container | None:
    kind = _get_node_type(tree)
    return None if is_leaf is not None and is_leaf(tree) else _STANDARD.get(kind) or REGISTERED.get(kind)


def tree_is_leaf(tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    """Whether this is no container, or one that `is_leaf` accepts."""
    return _container(tree, is_leaf) is None


_is_leaf = tree_is_leaf


@dataclasses.dataclass
class TreeSpec:
    """The form of a tree: its container's `type` and `context`, and the form of each branch. A leaf has no type."""

    type: Any
    context: Context
    children_specs: list["TreeSpec"]

    def __post_init__(self) -> None:
        self.num_children = len(self.children_specs)
        self.num_leaves: int = 1 if self.is_leaf() else sum(child.num_leaves for child in self.children_specs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TreeSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.type, *self.children_specs))

    def is_leaf(self) -> bool:
        """Whether this is the form of a single leaf."""
        return self.type is None

    def children(self) -> list["TreeSpec"]:
        """The form of each branch."""
        return list(self.children_specs)

    def child(self, index: int) -> "TreeSpec":
        """The form of one branch."""
        return self.children_specs[index]

    def unflatten(self, leaves: Iterable) -> PyTree:
        """A tree of this form with these leaves."""
        if len(leaves := list(leaves)) != self.num_leaves:
            raise ValueError(f"unflatten: the tree has {self.num_leaves} leaves, but {len(leaves)} were given")
        return self._filled(iter(leaves))

    def _filled(self, leaves: Iterator) -> PyTree:
        if self.type is None:
            return next(leaves)
        branches = [child._filled(leaves) for child in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(branches, self.context)

    def flatten_up_to(self, tree: PyTree) -> list:
        """What `tree` holds where this form has its leaves."""
        if self.type is None:
            return [tree]
        kind, mappings = _get_node_type(tree), (dict, OrderedDict, defaultdict)
        if kind in mappings and self.type in mappings:
            keys = self.context[1] if self.type is defaultdict else self.context
            branches = [tree[key] for key in keys] if set(keys) == set(tree) else None
        elif kind is self.type:
            found, context = SUPPORTED_NODES[kind].flatten_fn(tree)
            branches = list(found) if kind is deque or context == self.context else None
        else:
            branches = None
        if branches is None or len(branches) != self.num_children:
            raise ValueError(f"the trees differ in form: expected {self}, got {tree_structure(tree)}")
        pairs = zip(self.children_specs, branches, strict=True)
        return [leaf for child, branch in pairs for leaf in child.flatten_up_to(branch)]


class LeafSpec(TreeSpec):
    """The form of a single leaf."""

    def __init__(self) -> None:
        super().__init__(None, None, [])

    def __repr__(self) -> str:
        return "*"


_LEAF = LeafSpec()


def _flatten_into(leaves: list, tree: PyTree, is_leaf: IsLeaf) -> TreeSpec:
    if (container := _container(tree, is_leaf)) is None:
        leaves.append(tree)
        return _LEAF
    branches, context = container.flatten_fn(tree)
    return TreeSpec(_get_node_type(tree), context, [_flatten_into(leaves, branch, is_leaf) for branch in branches])


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list, TreeSpec]:
    """A tree's leaves in order, and its form."""
    leaves: list = []
    return leaves, _flatten_into(leaves, tree, is_leaf)


def tree_unflatten(leaves: Iterable, treespec: TreeSpec) -> PyTree:
    """The inverse of `tree_flatten`."""
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"tree_unflatten: expected the leaves and then a TreeSpec, got a {type(treespec).__name__}")
    return treespec.unflatten(leaves)


def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list:
    """A tree's leaves in order."""
    return tree_flatten(tree, is_leaf)[0]


def tree_iter(tree: PyTree, is_leaf: IsLeaf = None) -> Iterator:
    """An iterator over a tree's leaves."""
    return iter(tree_leaves(tree, is_leaf))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list:
    """The leaves of all the arguments."""
    return tree_leaves((args, kwargs))


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> TreeSpec:
    """A tree's form."""
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """A tree of the same form, of `func` applied to each leaf and to what the other trees hold in its place."""
    leaves, form = tree_flatten(tree, is_leaf)
    return form.unflatten(map(func, leaves, *map(form.flatten_up_to, rests)))


def tree_map_(func: Callable, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree_map` for the effects of `func`. It returns `tree` itself."""
    leaves, form = tree_flatten(tree, is_leaf)
    list(map(func, leaves, *map(form.flatten_up_to, rests)))
    return tree


def _only(wanted: Any, func: Callable) -> Callable:
    is_predicate = callable(wanted) and not isinstance(wanted, type)
    return lambda leaf: func(leaf) if (wanted(leaf) if is_predicate else isinstance(leaf, wanted)) else leaf


def tree_map_only(wanted: Any, /, func: Callable, tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree_map` of those leaves that are of the `wanted` types, or for which that function holds."""
    return tree_map(_only(wanted, func), tree, is_leaf=is_leaf)


def tree_map_only_(wanted: Any, /, func: Callable, tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree_map_only` for the effects of `func`."""
    return tree_map_(_only(wanted, func), tree, is_leaf=is_leaf)


def tree_all(pred: Callable, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    """Whether `pred` holds for every leaf."""
    return all(map(pred, tree_leaves(tree, is_leaf)))


def tree_any(pred: Callable, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    """Whether `pred` holds for some leaf."""
    return any(map(pred, tree_leaves(tree, is_leaf)))


def tree_leaves_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[tuple, Any]]:
    """Each leaf, after the keys that lead to it."""
    if (container := _container(tree, is_leaf)) is None:
        return [((), tree)]
    if container.flatten_with_keys_fn is None:
        raise ValueError(f"{type(tree).__name__} has no paths: register it with a flatten_with_keys_fn")
    branches = container.flatten_with_keys_fn(tree)[0]
    return [((key, *path), leaf) for key, branch in branches for path, leaf in tree_leaves_with_path(branch, is_leaf)]


def tree_flatten_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[tuple[tuple, Any]], TreeSpec]:
    """`tree_leaves_with_path`, and the tree's form."""
    return tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_map_with_path(func: Callable, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree_map` with each leaf's path as the first argument."""
    pairs, form = tree_flatten_with_path(tree, is_leaf)
    return form.unflatten(map(lambda pair, *others: func(*pair, *others), pairs, *map(form.flatten_up_to, rests)))


def keystr(kp: Iterable) -> str:
    """A path as Python would write it, such as `['layers'][0].weight`."""
    return "".join(map(str, kp))
