"""Every private part of PyTorch that shardwise uses, so that a new release breaks one file at most.

All of it is known to work on PyTorch 2.8 to 2.16, unless its comment gives other versions.
What serves reads of `p.grad`, stage 3's gathers on demand and a custom optimizer's state on disk
has run on 2.16 only.
"""

import ctypes
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import islice
from operator import attrgetter, methodcaller
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.utils._foreach_utils
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from shardwise._base.errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])

# Autograd.
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
current_graph_task = torch._C._current_graph_task_id
current_node = torch._C._current_autograd_node
will_execute = torch._C._will_engine_execute_node
next_sequence_number = torch._C._autograd._get_sequence_nr
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
TRANSPOSE_NODE, CAST_NODE = "TBackward0", "ToCopyBackward0"
PACKED = torch.empty(0, device="cpu")


def leaf_of(node: Any) -> torch.Tensor | None:
    """Returns the tensor whose gradient the node accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """Runs no saved-tensor hook, and yields PACKED for what one has taken."""
    for name in _saved_attributes(node.__class__):
        found = getattr(node, name)
        for saved in found if isinstance(found, tuple) else [found]:
            if saved is not None and saved.unpack_hook is not None:
                yield PACKED
            elif saved is not None and (tensor := saved.data) is not None:
                yield tensor


@cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def outside_compile(function: Function) -> Function:
    """Unlike `torch.compiler.disable`, this imports the compiler only at the first call."""
    return cast(Function, torch._compile._disable_dynamo(function))


def has_compiled() -> bool:
    """Returns whether `torch.compile` has traced anything in this process."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0


is_profiling = torch._C._autograd._profiler_enabled


# Tensors.
FOREACH = "_foreach_"
LIST_OPERATORS, ITEM = (FOREACH, "_fused_"), "_local_scalar_dense"
TENSOR_BASE = torch._C.TensorBase
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
use_count_of: Callable[[torch.Tensor], int] = methodcaller("_use_count")
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
has_storage = torch._C._has_storage
swap_tensor_impl = torch._C._swap_tensor_impl
make_subclass = torch.Tensor._make_subclass
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
no_subclass_hooks = torch._C.DisableTorchFunctionSubclass
no_transforms = torch._C._DisableFuncTorch
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
TO_COPY, FOREACH_NORM = torch.ops.aten._to_copy, torch.ops.aten._foreach_norm
AMP_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
SHALLOW_COPY_CHECK = "_has_compatible_shallow_copy_type"
flatten_wrapper: Callable[[Any], tuple[list[str], Any]] = methodcaller("__tensor_flatten__")
unflatten_of: Callable[[type], Any] = attrgetter("__tensor_unflatten__")


def count_owners(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage_id(storage))


def with_inner_levels(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Under `torch.func`, each transform wraps a tensor, and each level has a graph of its own."""
    yield tensor
    while is_transformed(tensor):
        yield (tensor := torch._C._functorch.get_unwrapped(tensor))


def foreach_form_of(name: str) -> Any:
    """Returns the operator that does the one of this name to a list of tensors, if there is one."""
    return getattr(torch.ops.aten, FOREACH + name, None)


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the tensors that the operator's schema says that it writes to."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = (a.name for a in declared if a.alias_info is not None and a.alias_info.is_write)
    return tree_leaves([given.get(name) for name in written])


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Has `clip_grad_norm_` and its kin pass such tensors in one call."""
    torch.utils._foreach_utils._foreach_supported_types.append(kind)


def post_accumulate_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """Autograd calls them in the order in which they were put into this dict."""
    hooks: dict[int, Any] = getattr(tensor, TENSOR_HOOKS[1])
    return hooks


def is_wrapper(value: object) -> bool:
    """Returns whether it is a tensor whose data is in other tensors, as quantized state is."""
    return isinstance(value, torch.Tensor) and hasattr(type(value), "__tensor_flatten__")


# DTensors, on 2.16 only. Their package is slow to import, and a program that has one has done so.
DTENSOR_SLOTS = ("_local_tensor", "_spec")


def is_dtensor(value: object) -> bool:
    package = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(package, "DTensor", ()))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of a DTensor, outside autograd, or else the tensor itself."""
    return getattr(tensor, DTENSOR_SLOTS[0]) if is_dtensor(tensor) else tensor


def set_local(dtensor: torch.Tensor, local: torch.Tensor) -> None:
    setattr(dtensor, DTENSOR_SLOTS[0], local)


def follow_dtensor(target: torch.Tensor, source: torch.Tensor) -> None:
    """Completes `target.data = source`, which leaves a DTensor its old local tensor."""
    for name in DTENSOR_SLOTS if is_dtensor(target) else ():
        setattr(target, name, getattr(source, name))


def is_strided_shard(placement: object) -> bool:
    return type(placement).__name__ == "_StridedShard"


def arrived(tensor: Any) -> torch.Tensor:
    """Waits for the result of a functional collective, which is a wrapper until then."""
    plain: torch.Tensor = (
        tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
    )
    return plain


# Modules. Their own tables run no property and no parametrization.
own_parameters: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_buffers")
MODULES_TABLE, EXTRA_STATE_SUFFIX = "_modules", "_extra_state"
own_modules: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter(MODULES_TABLE)
non_persistent: Callable[[torch.nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
MODULE_CALL = torch.nn.Module._call_impl.__code__
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_LOAD_STATE_DICT = torch.nn.Module.load_state_dict.__code__
_MODULE_APPLY = torch.nn.Module._apply.__code__


def is_moving_module() -> bool:
    """Returns whether this runs inside a call such as `module.to()` or `module.half()`."""
    return any(frame.f_code is _MODULE_APPLY for frame, _ in traceback.walk_stack(sys._getframe()))


def is_saving_module() -> bool:
    """Returns whether a module's `state_dict()` has called the operator that this runs in."""
    return _is_called_by("_save_to_state_dict")


def is_loading_one_module() -> bool:
    """As `is_saving_module`, for a library that loads a state dict one module at a time."""
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return _is_called_by("_load_from_state_dict") and _LOAD_STATE_DICT not in callers


def is_making_parameter() -> bool:
    frames = islice(traceback.walk_stack(sys._getframe()), 6)
    return any(frame.f_code is torch.nn.Parameter.__new__.__code__ for frame, _ in frames)


def _is_called_by(function: str) -> bool:
    frames = islice(traceback.walk_stack(sys._getframe(1)), 7)
    return any(frame.f_code.co_name == function for frame, _ in frames)


def has_foreign_forward_hooks(module: torch.nn.Module) -> bool:
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    known = ("shardwise.", "torch.distributed.tensor.")
    return any(not getattr(hook, "__module__", "").startswith(known) for hook in hooks)


def is_batch_norm(module: torch.nn.Module) -> bool:
    """Instance norm counts too."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


# Optimizers. A scheduler looks for the first of these to see that a step came before its own.
OPTIMIZER_NOTES = ("_opt_called", "_zero_grad_profile_name")
SCALER_CLEAN_STEPS = "_growth_tracker"


def note_step_for_schedulers(optimizer: torch.optim.Optimizer) -> None:
    setattr(optimizer, OPTIMIZER_NOTES[0], True)


def is_schedulers_patch(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def is_hook_table(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def hook_table(event: str) -> str:
    """The attribute that holds an optimizer's hooks for an event, such as "step_pre"."""
    return f"_optimizer_{event}_hooks"


def hooks_of(optimizer: torch.optim.Optimizer, event: str) -> dict[int, Any]:
    return getattr(optimizer, hook_table(event), OrderedDict())


# Process groups.
all_gather_of: Callable[[Any], Any] = attrgetter("_allgather_base")
reduce_scatter_of: Callable[[Any], Any] = attrgetter("_reduce_scatter_base")
default_store = dist.distributed_c10d._get_default_store


def count_collectives() -> int:
    """Returns how many this process has started, in all groups that torch.distributed knows."""
    count = 0
    for group in dist.distributed_c10d._world.pg_map:
        for device in group._device_types:
            backend: Any = group._get_backend(device)
            with suppress(RuntimeError):  # Gloo and NCCL count, but not every backend does.
                count += backend._get_sequence_number_for_group()
    return count


def abort_process_groups() -> None:
    dist.distributed_c10d._abort_process_group()


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def timeout_of(group: Any) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", timedelta(minutes=30))


# Storages. All versions can make a read of a freed storage raise, where they would follow a null
# pointer. But turning that off from Python came with 2.14, and builds without CUDA may not turn it
# on either. There the flags are written in place.
_set_message = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_clear_message = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)

# Offsets of flags in c10::StorageImpl. Those that forbid writes, which every build can set, tell
# the layout, and so give those that forbid all access.
_LAYOUTS: dict[tuple[int, ...], tuple[int, ...]] = {
    (59, 60): (59, 61),  # 2.8 to 2.15
    (60, 61): (59, 60, 62),  # 2.16
}
_HEAD_BYTES = 64


# It exchanges the memory of two storages, of which one may be empty. Older versions lack it.
swap_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


# The DataPtr of c10::StorageImpl lies between these offsets, and the size follows it.
_DATA_PTR, _SIZE = 16, 48


def exchange_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """For CPU storages of one size. Unlike `swap_memory`, it leaves a storage resizable."""
    pair = first, second
    for storage in pair:
        expected = [storage.data_ptr(), storage.nbytes()]
        words = (
            ctypes.c_uint64.from_address(storage_id(storage) + at) for at in (_DATA_PTR, _SIZE)
        )
        if [word.value for word in words] != expected:
            raise Error(
                f"offload='disk' cannot move a custom optimizer's state in this build of PyTorch "
                f"{torch.__version__}; use offload='cpu', or the PyTorch from PyPI"
            )
    pointer = ctypes.c_char * (_SIZE - _DATA_PTR)
    ours, theirs = (pointer.from_address(storage_id(storage) + _DATA_PTR) for storage in pair)
    ours.raw, theirs.raw = theirs.raw, ours.raw


def forbid_access(storage: torch.UntypedStorage, message: str) -> None:
    """A build that cannot take `message` speaks of a "Storage that is invalid"."""
    if _set_message:
        _set_message(storage_id(storage), message)
    else:
        _write_flags(storage, True)


def can_forbid_access() -> bool:
    try:
        return bool(_set_message or _flag_offsets())
    except Error:
        return False


def allow_access(storage: torch.UntypedStorage) -> None:
    if _clear_message:
        _clear_message(storage_id(storage))
    else:
        _write_flags(storage, False)


def _write_flags(storage: torch.UntypedStorage, value: bool) -> None:
    for offset in _flag_offsets():
        ctypes.c_bool.from_address(storage_id(storage) + offset).value = value


@cache
def _flag_offsets() -> tuple[int, ...]:
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    before = ctypes.string_at(storage_id(storage), _HEAD_BYTES)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    after = ctypes.string_at(storage_id(storage), _HEAD_BYTES)
    changed = tuple(at for at in range(_HEAD_BYTES) if before[at] != after[at])
    if changed not in _LAYOUTS:
        raise Error(
            f"stage 3 cannot guard released weights in this build of PyTorch {torch.__version__}, "
            "so reading one could crash; use stage 2, or the PyTorch from PyPI"
        )
    return _LAYOUTS[changed]
