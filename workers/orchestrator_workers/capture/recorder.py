"""Watches a step run: fills a tape, and notices whatever a graph could not repeat."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import compat
from ..patching import override
from ..protocol.errors import OrchestratorError, source_line
from .tape import Site, Tape, is_ordinary, leaves, written_by

aten = torch.ops.aten
_NOWHERE = Site()
HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__dlpack__, Tensor.apply_}
_MOST_FILLS = 16
_MASKED = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)

one_at_a_time = threading.RLock()
"""Recording patches a few functions for the whole process, and trial runs rewind its random generators."""


class _Current(threading.local):
    recorder: "Recorder | None" = None


_current = _Current()


@dataclass(frozen=True)
class Hazard:
    what: str
    site: Site


class Uncapturable(OrchestratorError, RuntimeError):
    pass


def refuse(hazard: Hazard) -> None:
    raise Uncapturable(f"{hazard.what}, which a graph cannot repeat; move it into an @eager_on_graph function")


def locate(frames: Iterable[tuple[FrameType, int]], names: Mapping[int, str]) -> Site:
    """`frames` run from the innermost outwards, and `names` are the model's modules by id."""
    frames = list(frames)
    running = (id(frame.f_locals["self"]) for frame, _ in frames if frame.f_code is compat.MODULE_CALL)
    return Site(source_line(frames), tuple(names[key] for key in running if key in names))


class Recorder(compat.DispatchMode):
    def __init__(
        self,
        device: torch.device,
        on_hazard: Callable[[Hazard], None],
        modules: Mapping[str, nn.Module] | None = None,
    ) -> None:
        """Given `modules`, a site names those that were running."""
        super().__init__()
        self.tape, self.listening = Tape(), True
        self.locating = False
        """Whether the tape gets each operator's site, which takes a walk of the stack."""
        self.before_op: Callable[[compat.OpOverload, list[Any], list[Tensor]], None] | None = None
        """Is given the operator, its arguments and those that it writes, even while the recorder is not listening."""
        self.check: Callable[[compat.OpOverload, Any], None] | None = None
        """Is given the operator and its arguments as they are, and may raise."""
        self._device, self._on_hazard = device, on_hazard
        self._made_unheard: dict[int, compat.StorageWeakRef] = {}
        self._names = None if modules is None else {id(module): name for name, module in modules.items()}

    @contextmanager
    def running(self) -> Iterator[None]:
        thread, synchronize = threading.get_ident(), torch.cuda.synchronize

        def recording() -> bool:
            return self.listening and threading.get_ident() == thread

        def watched_synchronize(*arguments: Any, **options: Any) -> None:
            if recording():
                self.report("torch.cuda.synchronize() waits for the device")
            synchronize(*arguments, **options)

        with one_at_a_time, ExitStack() as stack:
            stack.enter_context(override(torch.cuda, "synchronize", watched_synchronize))
            # transformers skips its host reads while a stream is captured. Every recording must see that same path.
            utilities = sys.modules.get("transformers.utils.import_utils")
            if utilities:
                capturing = utilities.is_cuda_stream_capturing
                stack.enter_context(override(utilities, "is_cuda_stream_capturing", lambda: recording() or capturing()))
            stack.enter_context(override(_current, "recorder", self))
            stack.enter_context(_HostReads(self))
            stack.enter_context(self)
            yield

    @staticmethod
    def current() -> "Recorder | None":
        return _current.recorder

    @property
    def rehearsing(self) -> bool:
        return self._names is not None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave torch's modes altogether: the compiler refuses to work under one, however idle."""
        self.__exit__(None, None, None)
        try:
            with compat.without_function_modes(_HostReads):
                yield
        finally:
            self.__enter__()

    @contextmanager
    def deaf(self) -> Iterator[None]:
        with override(self, "listening", False):
            yield

    def site(self) -> Site:
        return locate(traceback.walk_stack(sys._getframe()), self._names or {})

    def report(self, what: str) -> None:
        self._on_hazard(Hazard(what, self.site()))

    def made(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is new in this run, and so is not state."""
        return _key(tensor) in self._made_unheard or (_is_plain(tensor) and self.tape.number(tensor) in self.tape.sizes)

    def is_known(self, tensor: Tensor) -> bool:
        """Python may read a constant: that is only arithmetic on shapes, spelled with tensors."""
        return tensor.is_cpu and self.tape.number(tensor) in self.tape.constant

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd breaks these down, except in inference mode. Whole, they hide copies and reads.
        if _is_composite(op):
            with self:
                return compat.decompose(op, args, kwargs)
        if op.is_view and op is not aten.lift_fresh.default:
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            reshapes = torch.Tag.inplace_view in op.tags
            arguments = leaves([args, list(kwargs.values())])
            written = [] if reshapes else written_by(op, args, kwargs)
            if self.check:
                self.check(op, args)
            if self.before_op:
                self.before_op(op, arguments, written)
            if not self.listening or reshapes or op.namespace == "profiler":
                return self._unheard(op(*args, **kwargs), [] if op is aten.lift_fresh.default else arguments)
            site = self.site() if self.locating else _NOWHERE
            if op is aten.lift_fresh.default:
                if not args[0].is_cpu:
                    self.report("a tensor is made from Python data, and so copied from the host")
                self.tape.add_literal(args[0], site)
                return args[0]
            if op is aten._to_copy.default and self._is_small_upload(args[0], kwargs):
                values = args[0].flatten().tolist()
                with self:
                    return _filled(args[0].shape, values, kwargs.get("dtype") or args[0].dtype, kwargs["device"])
            tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
            if not all(map(_is_plain, tensors)):
                self.report(f"{op} is given a sparse, nested, quantised, conjugated or wrapped tensor")
                return op(*args, **kwargs)
            if hazard := self._hazard(op, args, kwargs, tensors):
                self.report(hazard)
            result = op(*args, **kwargs)
            if not hazard and _answers_from_values(op) and not all(map(self.is_known, tensors)):
                self.report(f"{op} reads a tensor's values on the host")
            if all(_is_plain(value) for value in leaves(result) if isinstance(value, Tensor)):
                self.tape.add(op, args, kwargs, result, written, site)
            else:
                self.report(f"{op} makes a sparse, nested or quantised tensor")
            return result

    def _is_small_upload(self, tensor: Tensor, kwargs: Any) -> bool:
        to_gpu = getattr(kwargs.get("device"), "type", None) == "cuda"
        return to_gpu and _is_plain(tensor) and self.is_known(tensor) and tensor.numel() <= _MOST_FILLS

    def _unheard(self, result: Any, arguments: list[Any]) -> Any:
        given = {_key(value) for value in arguments}
        for value in leaves(result):
            if (key := _key(value)) and key not in given:
                self._made_unheard[key] = compat.StorageWeakRef(value.untyped_storage())
        return result

    def _hazard(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> str | None:
        unknown = [tensor for tensor in tensors if not self.is_known(tensor)]
        if op.namespace == "c10d":
            return f"{op} uses a process group that is not a rank's own"
        if unknown and torch.Tag.data_dependent_output in op.tags:
            return "a tensor's value is read on the host (.item(), or a branch on it)"
        if unknown and shape_depends_on_values(op, args, kwargs, self._device):
            return f"the shape that {op.overloadpacket.__name__} gives depends on a tensor's values"
        target = kwargs.get("device")
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        devices = {tensor.device.type for tensor in tensors} | ({target.type} if target else set())
        if len(devices) > 1 and (target or op is aten.copy_.default or any(tensor.ndim for tensor in on_host)):
            return "a tensor is copied between the host and the device"
        random = torch.Tag.nondeterministic_seeded in op.tags and "cuda" not in devices
        if self._device.type == "cuda" and (random or any(tensor.is_cpu for tensor in unknown)):
            return HOST_WORK
        return None


HOST_WORK = "a tensor on the CPU is used, and a CUDA graph would bake its value in"


@functools.cache
def _is_composite(op: Any) -> bool:
    if not isinstance(op, compat.OpOverload) or op.namespace == "prim":
        return False
    keys = torch.DispatchKey
    own = (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd)
    return op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd) and not any(
        map(op.has_kernel_for_dispatch_key, own)
    )


@functools.cache
def _answers_from_values(op: Any) -> bool:
    """Whether it gives Python a number that may follow from values. Not all such operators are tagged."""
    numbers = any(str(result.type) in ("bool", "int", "float", "number") for result in compat.schema(op).returns)
    return numbers and (op.namespace not in ("aten", "prim") or "mask" in op.__name__)


def _filled(shape: torch.Size, values: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A CUDA graph cannot copy from ordinary host memory, but it can hold a few numbers as arguments of kernels."""
    result = torch.empty(shape, dtype=dtype, device=device)
    for element, value in zip(result.view(-1), values, strict=True):
        element.fill_(value)
    return result


def _key(value: Any) -> int | None:
    return compat.storage_key(value.untyped_storage()) if isinstance(value, Tensor) and _is_plain(value) else None


def _is_plain(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and not (tensor.is_conj() or tensor.is_neg())


def shape_depends_on_values(op: Any, args: Any, kwargs: Any, device: torch.device) -> bool:
    if op in _MASKED:
        masked = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        # Assigning one number through a mask is a fill. Any other masked write counts the mask on the host.
        return masked and (op is aten.index.Tensor or (device.type == "cuda" and not args[2].is_cpu))
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return torch.Tag.dynamic_output_shape in op.tags


class _HostReads(TorchFunctionMode):
    """These calls reach a tensor's memory without any operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self._recorder
        if not recorder.listening:
            pass
        elif function in HOST_READS or (function is Tensor.data_ptr and args[0].is_cpu):
            if not recorder.is_known(args[0]):
                recorder.report(f"a tensor's values are read on the host (.{function.__name__}())")
        elif function in (torch.tensor_split, Tensor.tensor_split):
            if any(
                isinstance(at, Tensor) and not recorder.is_known(at) for at in (*args[1:], *(kwargs or {}).values())
            ):
                recorder.report("tensor_split reads its indices on the host")
        elif function is torch.nn.functional.one_hot:
            # On the CPU it checks the ids on the host. A scatter refuses the same ids, inside the operator.
            given: list[Any] = [*args, *(kwargs or {}).values(), -1]
            ids, classes = given[:2]
            if args and classes > 0 and ids.dtype == torch.int64:
                return ids.new_zeros(*ids.shape, classes).scatter_(-1, ids[..., None], 1)
        elif function in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], (list, tuple, int, float)):
            tensors = (item for item in leaves(args[0]) if isinstance(item, Tensor))
            if not all(map(recorder.is_known, tensors)):
                recorder.report("a tensor is made from a list of tensors, which reads them on the host")
            elif kwargs and kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
                # Made directly there, it would be copied without any operator.
                return function(*args, **{**kwargs, "device": "cpu"}).to(kwargs["device"])
        return function(*args, **(kwargs or {}))
