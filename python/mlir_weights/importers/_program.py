"""The weights of a torch program: one resource for each storage, under its checkpoint's name."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from .. import _native
from .._arrays.lazy import TensorSource
from .._arrays.sources import get_source, iterate_arrays
from .._extras import import_optional
from .._ir.messages import join_names
from .._ir.records import CONSTANT_PREFIX, Record, compute_digest
from .._ir.rewriter import Rewriter, rewrite_module
from .._ir.types import TensorType
from .._types import Checkpoint
from ._frontend import WeightSupplier, legalize_for_host

_META_REMEDY = (
    "Build the model under accelerate.init_empty_weights(), which leaves its buffers real, and "
    "not under torch.device('meta'). to_empty() would leave them uninitialized."
)


def list_named_tensors(program: Any) -> list[tuple[str, Any]]:
    """The state dict, and then the tensors that no checkpoint has."""
    constants = [(CONSTANT_PREFIX + name, value) for name, value in program.constants.items()]
    items = [
        item for item in (*program.state_dict.items(), *constants) if hasattr(item[1], "stride")
    ]
    return list(iterate_arrays(dict(items)))


def _list_used_tensors(program: Any) -> list[Any]:
    nodes = list(program.graph.nodes)
    inputs = {node.name for node in nodes if node.op == "placeholder" and node.users}
    targets = [
        spec.target for spec in program.graph_signature.input_specs if spec.arg.name in inputs
    ]
    tensors = [program.state_dict.get(each, program.constants.get(each)) for each in targets]
    if len(inputs) < len(program.graph_signature.input_specs):
        # On the frozen path, tensors have replaced their placeholders.
        flatten = import_optional("torch.utils._pytree", "torch").tree_leaves
        tensors += [leaf for node in nodes for leaf in flatten((node.args, node.kwargs))]
    tensors = [each for each in tensors if hasattr(each, "stride")]
    return [inner for _, inner in iterate_arrays(tensors)]


class ProgramWeights:
    def __init__(self, copy: bool | None, checkpoint: Checkpoint | None = None) -> None:
        from .._arrays.torch import get_layout_key, is_without_data

        self._get_key, self._is_without_data = get_layout_key, is_without_data
        self._copy = copy
        self._supplier = None if checkpoint is None else WeightSupplier(checkpoint)
        self._programs: list[Any] = []
        # The tied names of each storage. The programs keep the tensors alive.
        self._names: dict[Hashable, list[str]] = {}
        # Each tensor is kept, so that no other takes its address.
        self._attributes: dict[Hashable, tuple[Any, Any]] = {}
        self._records: dict[str, Record] = {}

    def register_program(self, program: Any) -> bool:
        """Return whether `program` is new. A storage keeps the names that it already has."""
        if any(program is known for known in self._programs):
            return False
        self._programs.append(program)
        names_by_key: dict[Hashable, list[str]] = {}
        for name, tensor in list_named_tensors(program):
            names = names_by_key.setdefault(self._get_key(tensor), [])
            if not (names and name.startswith(CONSTANT_PREFIX)):
                names.append(name)
        names_by_key = {key: names for key, names in names_by_key.items() if key not in self._names}
        if self._supplier:
            self._match_checkpoint(self._supplier, program, names_by_key)
        self._names |= names_by_key
        for name, *aliases in names_by_key.values():
            if aliases:
                self._records[name] = Record(aliases=tuple(aliases))
        return True

    def _match_checkpoint(
        self, supplier: WeightSupplier, program: Any, names_by_key: dict[Hashable, list[str]]
    ) -> None:
        """Give each group the checkpoint's names, and check that no required one is missing."""
        keys = [
            self._get_key(each)
            for each in _list_used_tensors(program)
            if self._is_without_data(each)
        ]
        required_keys = [key for key in dict.fromkeys(keys) if key in names_by_key]
        state = {
            key: names
            for key, names in names_by_key.items()
            if not names[0].startswith(CONSTANT_PREFIX)
        }
        supplier.choose_rename(
            state.values(), [state[key] for key in required_keys if key in state]
        )
        buffers = []
        for key in required_keys:
            if key not in state:
                name = names_by_key[key][0].removeprefix(CONSTANT_PREFIX)
                if supplier.find_key(name):
                    state[key] = [name]
                else:
                    buffers.append(name)
        if buffers:
            raise ValueError(
                f"{join_names(buffers)} is on the meta device, and is in no checkpoint. "
                + _META_REMEDY
            )
        supplier.require_names([state[key] for key in required_keys])
        names_by_key |= {key: supplier.rename_group(names) for key, names in state.items()}

    def is_from_checkpoint(self, tensor: Any) -> bool:
        names = self._names.get(self._get_key(tensor))
        return names is not None and not names[0].startswith(CONSTANT_PREFIX)

    def get_attribute(self, tensor: Any, type_: Any, fallback_name: str) -> Any:
        if (key := self._get_key(tensor)) not in self._attributes:
            name, *aliases = self._names.get(key, [fallback_name])
            source: Any = tensor
            if self._supplier and self._is_without_data(tensor) and tensor.numel():
                expected = TensorType(
                    tuple(tensor.shape), _native.get_element_type(tensor.dtype)[0]
                )
                source, stages = self._supplier.get_source([name, *aliases], expected)
                if stages:
                    self._records[name] = Record(aliases=tuple(aliases), stages=stages)
            elif not tensor.numel():
                source = b""
            attribute = _native.create_resource(
                source, name, type_, None, self._copy, None, False, None, "raise"
            )
            self._attributes[key] = attribute, tensor
        return self._attributes[key][0]

    def record_inline(self, program: Any, is_inline: Callable[[str, Any], bool]) -> None:
        """Record the used weights that are not resources, so that `attach` cannot ignore them."""
        used = {self._get_key(tensor): tensor for tensor in _list_used_tensors(program)}
        for key, tensor in used.items():
            name, *aliases = self._names.get(key, [CONSTANT_PREFIX])
            if not name.startswith(CONSTANT_PREFIX) and tensor.numel() and is_inline(name, tensor):
                created = self._attributes.get(key)
                source: TensorSource = get_source(created[0] if created else tensor, name)
                type_ = TensorType(tuple(tensor.shape), _native.get_element_type(tensor.dtype)[0])
                record = self._records.get(name, Record(aliases=tuple(aliases)))
                self._records[name] = record._replace(
                    storage="inline", type=type_, digest=compute_digest(source)
                )

    def write_records(self, module: Any, *, is_complete: bool) -> None:
        """Store the records. A complete module also loses its meta devices, and is legalized."""

        def edit_module(rewriter: Rewriter) -> None:
            names = set(rewriter.names)
            rewriter.records.update(
                (name, record)
                for name, record in self._records.items()
                if not is_complete or name in names or record.storage == "inline"
            )
            if is_complete:
                if self._supplier:
                    _replace_meta_devices(rewriter)
                legalize_for_host(rewriter)

        rewrite_module(module, edit_module, verify=False)


def _replace_meta_devices(rewriter: Rewriter) -> None:
    editor = rewriter.editor
    for op in editor.list_operations(rewriter.root):
        if editor.get_name(op) == "torch.constant.device":
            if editor.read_string(editor.get_attribute(op, "value")) == "meta":
                rewriter.set_attribute(op, "value", editor.create_string("cpu"))
