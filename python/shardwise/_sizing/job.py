"""What the user has, and the settings of `shard` that are left to choose."""

import json
from dataclasses import dataclass, fields

from shardwise._base.errors import InvalidInput
from shardwise._base.text import counted

# These are the classes of `shardwise.optim`, in lower case.
COMPRESSED = ("onebitadam", "onebitlamb", "zerooneadam")
OPTIMIZERS = (
    *("adagrad", "adam", "adamw", "lamb", "lars", "lion", "muon", "radam", "ralamb"),
    *("rangerlars", "sgd"),
    *COMPRESSED,
)


@dataclass(frozen=True)
class Model:
    """Each number counts parameters."""

    name: str | None
    parameters: int
    root: int
    """Those in no block. Stage 3 holds them from the forward pass until after the backward pass."""
    largest_block: int
    last_block: int
    largest_tensor: int


@dataclass(frozen=True)
class Job:
    model: Model
    memory: int
    """The bytes that each rank has on its device."""
    cpu_memory: int | None = None
    """The bytes that the ranks of one node share for offload. None sets no limit."""
    ranks: int = 1
    hosts: int = 1
    device: str = "cuda"
    dtype: str = "bf16"
    optimizer: str | None = "adamw"
    """None for one that is not built in, which has `state_bytes` per parameter."""
    state_bytes: float | None = None
    micro_batches: int = 1

    def __post_init__(self) -> None:
        if self.ranks % self.hosts:
            raise InvalidInput(
                f"{counted(self.ranks, 'rank')} cannot be spread evenly over {self.hosts} nodes; "
                "--ranks counts those of all nodes"
            )
        if self.device == "cpu" and self.cpu_memory is not None:
            raise InvalidInput(
                "--cpu-memory is for offload from a GPU; with --device cpu, "
                "give each rank's share as --memory"
            )

    @property
    def ranks_per_host(self) -> int:
        return self.ranks // self.hosts

    @property
    def is_compressed(self) -> bool:
        return self.optimizer in COMPRESSED

    @property
    def reduces_natively(self) -> bool:
        """This is what `reduce="auto"` decides."""
        return self.hosts > 1 and self.ranks_per_host > 1


@dataclass(frozen=True)
class Setting:
    """The names and the defaults are those of `shard`."""

    stage: int
    shard_group_size: int | None = None
    offload: str | None = None
    offload_weights: str | None = None
    master_bits: int = 32
    state_bits: int = 32
    exchange_bits: int = 32

    def keywords(self) -> dict[str, int | str]:
        chosen = {}
        for field in fields(self):
            if (value := getattr(self, field.name)) != field.default:
                chosen[field.name] = value
            if value == "disk":
                chosen["offload_dir"] = "."
        return chosen

    def bits(self) -> dict[str, int]:
        """Returns the keywords that change the maths."""
        return {name: int(n) for name, n in self.keywords().items() if name.endswith("_bits")}

    @property
    def has_weights_on_disk(self) -> bool:
        return self.stage == 3 and (self.offload_weights or self.offload) == "disk"

    def group_size(self, job: Job) -> int:
        usual = job.ranks_per_host if job.is_compressed else job.ranks
        return 1 if self.stage == 0 else self.shard_group_size or usual

    def reducing_ranks(self, job: Job) -> int:
        """Returns among how many ranks a backward pass sends its gradients."""
        group = self.group_size(job)
        is_plain_ddp = group == 1 and not job.is_compressed and self.exchange_bits == 32
        return job.ranks if is_plain_ddp else group

    def __str__(self) -> str:
        return ", ".join(f"{name}={json.dumps(value)}" for name, value in self.keywords().items())
