"""What one setting costs a rank: the core's estimate, where it lies, and which links it uses."""

from dataclasses import dataclass, replace

from shardwise._sizing import transient
from shardwise._sizing.job import Job, Setting
from shardwise._sizing.native import core

# As in src/backend/gpu/gpu_backend.h and src/store/store.h.
_PINNED_BYTES = 32 * 2**20
_DISK_BUFFER_BYTES = 256 * 2**20

_RULES = {"rangerlars": "lookahead+ralamb"}
WITH_MOMENTUM = ("sgd", "lars")


@dataclass(frozen=True)
class Traffic:
    """The bytes of one step."""

    per_rank: int
    between_nodes: int
    """What each node sends to the others."""


@dataclass(frozen=True)
class Costs:
    """The bytes of one rank at its peak, by what they hold."""

    device: dict[str, int]
    host: dict[str, int]
    disk: dict[str, int]
    traffic: Traffic
    compressed_traffic: Traffic | None

    @property
    def on_device(self) -> int:
        return sum(self.device.values())

    @property
    def on_host(self) -> int:
        return sum(self.host.values())

    @property
    def on_disk(self) -> int:
        return sum(self.disk.values())


def costs_of(job: Job, setting: Setting) -> Costs:
    """Raises InvalidInput for a setting that `shard` would refuse."""
    estimate = _estimate(job, setting)
    memory = estimate.memory
    # The sums of `no_sync` are what more micro-batches add, and no offload moves them.
    sums = _estimate(replace(job, micro_batches=1), setting).memory.gradients
    # The errors that a rounded exchange feeds back count as state.
    state = _estimate(job, replace(setting, exchange_bits=32)).memory.state
    device = {
        "weights": memory.weights,
        "state": state,
        "exchange_errors": memory.state - state,
        "gradients": sums,
        "no_sync_gradients": memory.gradients - sums,
        "gathered_weights": transient.gathered_weights(job, setting),
        "unsent_gradients": transient.unsent_gradients(job, setting),
        "owners_gradients": transient.owners_gradients(job, setting),
        "buffers": transient.message_buffers(job, setting),
    }
    host, disk = {}, {}
    if setting.offload and job.device != "cpu":
        moved = ["state", "exchange_errors", "gradients", "owners_gradients"]
        moved += ["weights"] if setting.stage == 3 else []
        host = {name: device.pop(name) for name in moved}
        host["buffers"] = _PINNED_BYTES + transient.exchange_buffers(job, setting)
    else:
        device["buffers"] += transient.exchange_buffers(job, setting)
    if setting.offload == "disk":
        streams_through = host or device
        disk = {name: streams_through.pop(name) for name in ("state", "exchange_errors")}
        most = _DISK_BUFFER_BYTES if job.optimizer else transient.resident_state(job)
        streams_through["disk_buffers"] = min(most, disk["state"])
    if setting.has_weights_on_disk:
        streams_through = host or device
        disk["weights"] = streams_through.pop("weights")
        streams_through["weight_buffers"] = min(_DISK_BUFFER_BYTES, disk["weights"])

    compressed = estimate.compressed_bytes_sent
    return Costs(
        device=_in_use(device),
        host=_in_use(host),
        disk=_in_use(disk),
        traffic=_traffic(job, setting, estimate.bytes_sent),
        compressed_traffic=None if compressed is None else _traffic(job, setting, compressed),
    )


def _in_use(parts: dict[str, int]) -> dict[str, int]:
    return {name: count for name, count in parts.items() if count}


def _traffic(job: Job, setting: Setting, sent: int) -> Traffic:
    """A ring leaves each node once, so a node sends one rank's bytes for each ring through it."""
    if job.hosts == 1:
        return Traffic(sent, 0)
    group = setting.group_size(job)
    in_group = _estimate(job, setting, ranks=group).bytes_sent
    between_groups = (sent - in_group) * min(group, job.ranks_per_host)
    return Traffic(sent, between_groups + (in_group if group > job.ranks_per_host else 0))


def _estimate(job: Job, setting: Setting, ranks: int | None = None) -> core.Estimate:
    """With `ranks`, it is that of one shard group alone."""
    options = core.Options()
    options.stage = setting.stage
    options.shard_group_size = setting.group_size(job)
    options.reduction = core.Reduction["native" if job.reduces_natively else "ordered"]
    # Only the last bucket is padded, so one gives the same figures without laying out millions.
    options.bucket_size = job.model.parameters
    for name, bits in setting.bits().items():
        if not (ranks and name == "exchange_bits"):
            setattr(options, name, bits)
    rule = job.optimizer or ""
    workload = core.Workload(
        parameters=job.model.parameters,
        dtype=core.DType[job.dtype],
        root_parameters=job.model.root + job.model.last_block,
        ranks=ranks or job.ranks,
        nodes=1 if ranks else job.hosts,
        micro_batches=job.micro_batches,
        rule=_RULES.get(rule, rule),
        settings={"momentum": 0.9} if rule in WITH_MOMENTUM else {},
        state_bytes_per_parameter=job.state_bytes or 0,
    )
    return core.estimate(workload, options)
