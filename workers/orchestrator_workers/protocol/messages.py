"""What the controller and a rank say to each other, apart from the transaction's orders and votes.

A command travels as `(number, command)` and gets one `Answer`. Every rank of a replica gets its commands in one order.
Users' values travel as `wire` bytes, so that one which cannot be read fails its own command and nothing else.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import Fault
from .grid import Rank
from .votes import Shape

# Starting and joining


@dataclass(frozen=True)
class ParcelAddress:
    """Where a rank finds a `wire.Parcel`."""

    path: str


@dataclass(frozen=True)
class Place:
    """Where a rank runs."""

    device: str
    threads: int
    sharing: int = 1
    """How many ranks use the same device's memory."""
    host: str = ""
    """Equal for ranks that can share memory."""
    address: str = "127.0.0.1"
    interface: str = "lo"


@dataclass(frozen=True)
class Pretrained:
    folder: str
    random_weights: bool = False
    trust_remote_code: bool = False
    causal: bool = False
    """Load it as a causal language model, whatever its `architectures` say."""
    base: bool = False
    """Load it as an encoder: without a head, unless that is a sequence classifier."""


@dataclass(frozen=True)
class Source:
    """Everything that a rank needs to build its shard."""

    model: Pretrained | ParcelAddress
    """A parcel holds a module, or a function that returns one."""
    dtype: str | None
    tp_plan: Mapping[str, str] | None
    seed: int


@dataclass(frozen=True)
class Assign:
    rank: Rank
    place: Place


@dataclass(frozen=True)
class Leave:
    """Give up the group, and every graph that depends on it. The answer is the programs that still have graphs."""


@dataclass(frozen=True)
class Listen:
    """For TP rank 0: open a meeting place for a new group. The answer is a `Meeting`."""

    one_host: bool


@dataclass(frozen=True)
class Meeting:
    address: str
    port: int
    shared_memory: str | None


@dataclass(frozen=True)
class Join:
    meeting: Meeting | None
    timeout_s: float


@dataclass(frozen=True)
class Load:
    """Build the shard, in place of any earlier one. The answer is a `Loaded`."""

    source: Source


@dataclass(frozen=True)
class Loaded:
    free_bytes: int
    checksum: int | None
    """Of a factory's whole model, unless the factory asked which rank it was on."""
    together: bool
    """Building it called collectives, so the replica's ranks can only build it again all at once."""


@dataclass(frozen=True)
class Export:
    """Answer with the whole weights of the model that this rank's factory built."""


@dataclass(frozen=True)
class Seed:
    seed: int


# Programs


@dataclass(frozen=True)
class Axis:
    """One axis of one input tensor that follows a named dimension."""

    tensor: int
    axis: int
    name: str
    pad: float | None = None


@dataclass(frozen=True)
class ModuleSpec:
    method: str
    example: bytes
    """The arguments by name, and the names of those that were given by position."""
    axes: tuple[Axis, ...]
    buckets: tuple[Shape, ...]
    state: tuple[str, ...] = ()
    fuse: bool = True
    compile: bool = False
    split_at: tuple[str, ...] = ()
    eager_segments: bool = False


@dataclass(frozen=True)
class DecoderSpec:
    max_batch: int
    max_prefill_tokens: int
    context: int
    cache_bytes: int
    cache_tokens: int | None
    compile: bool = False
    split_at: tuple[str, ...] = ()


@dataclass(frozen=True)
class Define:
    """Set a program up for capture. The answer is a `Defined`."""

    program: int
    spec: ModuleSpec | DecoderSpec


@dataclass(frozen=True)
class Defined:
    buckets: tuple[Shape, ...]
    optimisable: bool
    cache_tokens: int = 0


@dataclass(frozen=True)
class Describe:
    """Answer with the names of the positional parameters of one of the model's methods."""

    method: str


@dataclass(frozen=True)
class Drop:
    """Release a program's graphs, and with `forget` the program too."""

    program: int
    forget: bool = False


# Serving


@dataclass(frozen=True)
class Call:
    """Run a step. With a bucket the payload is the input tensors; without, it is `(args, kwargs)` for an eager call."""

    program: int
    bucket: Shape | None
    payload: bytes | None
    """None when the tensors are in the mailbox."""


@dataclass(frozen=True)
class OpenMailbox:
    """Paths of the memory, of each rank's pipe, and of the pipe for all ranks' replies."""

    memory: str
    bells: tuple[str, ...]
    replies: str


@dataclass(frozen=True)
class Collect:
    """Give the answer to the last call in the mailbox."""


@dataclass(frozen=True)
class Called:
    result: bytes | None
    """From TP rank 0 alone, unless it is in the mailbox."""
    changed_module: bool = False


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Prompt:
    request: int
    tokens: tuple[int, ...]
    max_new_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    urgent: bool = False
    """Report each token at once, not every few steps."""
    logits: bool = False


@dataclass(frozen=True)
class Generate:
    """Not answered: `Tokens` follow, or `Broke`."""

    prompts: tuple[Prompt, ...]
    cancelled: tuple[int, ...] = ()


@dataclass
class Progress:
    tokens: list[int] = field(default_factory=list)
    logits: list[bytes] = field(default_factory=list)
    finish_reason: str | None = None


# Upkeep


@dataclass(frozen=True)
class UpdateWeights:
    weights: ParcelAddress
    dry_run: bool = False


@dataclass(frozen=True)
class Sleep:
    pass


@dataclass(frozen=True)
class Wake:
    pass


@dataclass(frozen=True)
class Apply:
    function: bytes


@dataclass(frozen=True)
class Measure:
    """Answer with a `Usage`, without waiting for generations to finish."""


@dataclass(frozen=True)
class Usage:
    device: str
    graphs: Mapping[int, Mapping[Shape, str]]
    """The mode of each committed bucket, by program."""
    capture_s: float
    memory_bytes: int
    weight_bytes: int


@dataclass(frozen=True)
class Shutdown:
    pass


# From a rank


@dataclass(frozen=True)
class Answer:
    number: int
    value: Any = None
    fault: Fault | None = None
    fatal: bool = False
    """The fault left the device unusable."""
    broken: bool = False
    """The fault left the group unusable."""


@dataclass(frozen=True)
class Working:
    """The rank has started on one bucket of an order."""

    bucket: Shape


@dataclass(frozen=True)
class Tokens:
    progress: Mapping[int, Progress]
    steps: Mapping[tuple[Shape, bool], int]
    """How many steps ran since the last report, by bucket and by whether they were replayed."""


@dataclass(frozen=True)
class Broke:
    """The decode loop failed and dropped its requests."""

    fault: Fault
    fatal: bool


# On the control socket, which a rank reads even while it is busy


@dataclass(frozen=True)
class Abort:
    """Stop waiting for peers. Applies to the groups that commands up to `number` have formed or will form."""

    number: int


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Pong:
    moved: bool
    """The rank got further since the last ping."""
    waiting: bool
    """It is waiting for its peers."""
