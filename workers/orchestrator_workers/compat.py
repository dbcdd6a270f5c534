"""Every private call into torch or Python, and every difference between the versions that we support."""

# ruff: noqa: E402

import contextlib
import ctypes
import functools
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import numpy
import torch
import torch.distributed as dist

from .patching import override
from .releases import require_torch

require_torch(torch.__version__)  # An older torch lacks some of the names below.

from torch._C._distributed_c10d import AllgatherOptions, _create_work_from_future  # type: ignore[attr-defined]
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["AllgatherOptions", "DispatchMode", "OpOverload", "StorageWeakRef"]

_ASKED = "asked_by_the_model"

MODULE_CALL = torch.nn.Module._call_impl.__code__
"""The frame of this code has the called module as its `self`."""


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Saying no saves importing the compiler, which takes a second."""
        return False


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def without_function_modes(kind: type) -> Iterator[None]:
    """Take one kind of mode out, wherever it is on the stack."""

    def install(modes: list[Any]) -> None:
        for _ in range(torch._C._len_torch_function_stack()):
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)

    before = torch.overrides._get_current_function_mode_stack()
    install([mode for mode in before if not isinstance(mode, kind)])
    try:
        yield
    finally:
        install(before)


def decompose(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The operator as autograd would break it down; `op.decompose` prefers the compiler's Python versions."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def never_inline(function: Any) -> None:
    """Have the compiler end its graph at a call of `function`, without importing the compiler."""
    function._torchdynamo_disable = True


@contextlib.contextmanager
def compiler_settings(never_traced: Iterable[Any]) -> Iterator[None]:
    """Frames of the `never_traced` functions, and all below them, run as they are."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy
    from torch._dynamo.variables import SymNodeVariable
    from torch.fx.experimental import _config

    shapes: Any = _config
    for function in never_traced:
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    evaluate = SymNodeVariable.evaluate_expr

    def noted(variable: Any, *arguments: Any) -> Any:
        if node := getattr(variable.sym_num, "node", None):
            vars(node.shape_env).setdefault(_ASKED, []).append(node.expr)
        return evaluate(variable, *arguments)

    # Floats are baked in, as everywhere in a graph; left symbolic they would become tensors on the host. And a batch
    # size that happens to equal a width must not be tied to it, or the next bucket would compile again.
    with (
        torch._dynamo.config.patch(recompile_limit=64, specialize_float=True),
        shapes.patch(use_duck_shape=False),
        override(SymNodeVariable, "evaluate_expr", noted),
    ):
        yield


def admit_size_one(graph: torch.fx.GraphModule, inputs: list[Any]) -> None:
    """Let a compiled piece serve sizes of 1, which the compiler would trace again. Call it before guards are made.

    A size that the model's Python asked about, or that may be squeezed or sliced away, is left as it is.
    """
    from torch.utils._sympy.value_ranges import ValueRanges

    if any("squeeze" in (name := str(node.target)) and "unsqueeze" not in name for node in graph.graph.nodes):
        return
    sliced = set().union(*map(_sizes_sliced_away, graph.graph.nodes))
    for shapes in {size.node.shape_env for size in inputs if isinstance(size, torch.SymInt)}:
        asked = [shapes.replace(question) for question in vars(shapes).get(_ASKED, ())]
        for symbol, bounds in list(shapes.var_to_range.items()):
            alike = all(q.subs(symbol, 1) == q.subs(symbol, 2) for q in asked if symbol in q.free_symbols)
            if bounds.lower == 2 < bounds.upper and alike and symbol not in sliced:
                shapes.var_to_range[symbol] = ValueRanges(1, bounds.upper)


def _sizes_sliced_away(node: torch.fx.Node) -> set[Any]:
    """`x[:2]` is traced as two rows, and with one row its kernel would read past the end."""
    if node.target not in (operator.getitem, operator.setitem) or not isinstance(node.args[0], torch.fx.Node):
        return set()
    whole, index = node.args[0].meta.get("example_value"), node.args[1]
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if isinstance(part, slice)]
    if not isinstance(whole, torch.Tensor) or not any(type(n) is int for p in parts for n in (p.start, p.stop)):
        return set()
    before, after = (
        Counter(size.node.expr for size in getattr(value, "shape", ()) if isinstance(size, torch.SymInt))
        for value in (whole, node.meta.get("example_value"))
    )
    return {symbol for size in before - after for symbol in size.free_symbols}


def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    settings = {
        "fallback_random": True,  # Eager's random numbers, so that verification can compare.
        "compile_threads": 1,  # Helper processes would take the other ranks' cores.
        "triton.autotune_pointwise": False,  # One kernel serves every bucket, so tuning it for the first gains little.
    }
    return compile_fx(graph, inputs, config_patches=settings)


def generated_code_to(keep: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Inductor hands over each module that it generates, or loads from its cache."""
    from torch._inductor.graph import GraphLowering

    return override(GraphLowering, "save_output_code", keep)


def compile_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def schema(op: OpOverload) -> Any:
    return op._schema


def storage_key(storage: torch.UntypedStorage) -> int:
    """Unique for as long as a `StorageWeakRef` to the storage exists."""
    return storage._cdata


def revive(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    return torch.UntypedStorage._new_with_weak_ptr(reference.cdata)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def dict_versions(dicts: list[dict[Any, Any]]) -> Callable[[], object]:
    """Gives a value that changes whenever one of these does. The caller keeps them alive."""
    if sys.version_info >= (3, 13) or not dicts:
        return lambda: list(map(torch._C._dynamo.guards.dict_version, dicts))
    # Until then a dictionary holds its version (PEP 509) right after its length, and one gather reads them all.
    addresses = numpy.array(list(map(id, dicts))) + object.__basicsize__ + 8
    first, places = int(addresses.min()), (addresses - addresses.min()) // 8
    # The gaps between these places may not be mapped, so nothing else of this array may be read.
    memory = numpy.ctypeslib.as_array((ctypes.c_uint64 * (int(places.max()) + 1)).from_address(first))
    return lambda: memory[places].tobytes()


copy_each = torch._foreach_copy_
"""One kernel for all tensors whose layouts match. Even for one, a GPU starts it sooner than a copy."""


def same_layouts(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    """A quick test that each still has its type, device, shape and strides. It may say no for other reasons too."""
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(guards.check, *tensors)


def borrow(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """The same memory, without owning it: the allocator may hand it to someone else.

    With a `device`, it is pinned memory as that device's kernels see it.
    """
    storage, device = tensor.untyped_storage(), device or tensor.device
    loan = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    return tensor.new_empty(0, device=device).set_(loan, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


def launcher(graph: torch.cuda.CUDAGraph) -> Callable[[], None]:
    """`graph.replay` without its Python wrapper."""
    return functools.partial(torch._C._CUDAGraph.replay, graph)


set_grad_enabled = torch._C._set_grad_enabled
"""A tenth of the cost of `torch.no_grad()`."""


def forget_cublas_workspaces() -> None:
    """A workspace made during a capture lies in that graph's pool, so no other graph or eager call may reuse it."""
    torch._C._cuda_clearCublasWorkspaces()


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Undo what an invalidated capture leaves in the allocator."""
    with contextlib.suppress(RuntimeError):  # From 2.13 on, torch has done this itself.
        torch._C._cuda_endAllocateToPool(device.index, pool)
    if torch.__version__ < "2.14":  # Later, resetting the graph releases the pool.
        torch._C._cuda_releasePool(device.index, pool)


def finished_work(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    kind: Any = dist.ProcessGroupGloo
    options = kind._Options()
    options._devices, options._timeout = [kind.create_device(hostname=address)], timeout
    return kind(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def gather_into(backend: Any) -> Any:
    return getattr(backend, "all_gather_single", None) or backend._allgather_base
