"""Tries every setting, and keeps those that fit and are worth a look."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from shardwise._sizing.costs import Costs, costs_of
from shardwise._sizing.job import Job, Setting

_OFFLOADS = (None, "cpu", "disk")
_MOST_RANKS = 2**14


@dataclass(frozen=True)
class Choice:
    setting: Setting
    costs: Costs

    @property
    def traffic(self) -> tuple[int, ...]:
        """The slower links come first, and so do compressed steps, which are most of a run."""
        exact = self.costs.traffic
        usual = self.costs.compressed_traffic or exact
        return usual.between_nodes, exact.between_nodes, usual.per_rank, exact.per_rank

    @property
    def drawbacks(self) -> tuple[int, int, int]:
        """What it gives up: bits of the messages, bits of the state, and the speed of the step."""
        s = self.setting
        dropped = (32 - s.master_bits) + 2 * (32 - s.state_bits)
        # With the weights on the host too, every pass copies them to the GPU.
        distance = ("weights" in self.costs.host) + 2 * ("weights" in self.costs.disk)
        slowness = 3 * _OFFLOADS.index(s.offload) + distance
        return 32 - s.exchange_bits, dropped, slowness

    def fits(self, job: Job) -> bool:
        return self.costs.on_device <= job.memory and self.fits_the_host(job)

    def fits_the_host(self, job: Job) -> bool:
        return job.cpu_memory is None or self.costs.on_host * job.ranks_per_host <= job.cpu_memory


@dataclass(frozen=True)
class Remedy:
    """With these fields of the job changed, the setting would fit."""

    change: dict[str, int | str]
    setting: Setting


def fitting(job: Job) -> list[Choice]:
    """Returns all, least traffic first."""
    found = (choice for choice in _choices(job) if choice.fits(job))
    return sorted(found, key=lambda c: (c.traffic, c.drawbacks, c.costs.on_device))


def shortlist(choices: list[Choice]) -> list[Choice]:
    """Drops each choice that one before it beats. They must be in the order of `fitting`."""
    kept: list[Choice] = []
    for choice in choices:
        if not any(_beats(earlier, choice) for earlier in kept):
            kept.append(choice)
    return kept


def _beats(earlier: Choice, later: Choice) -> bool:
    if earlier.drawbacks == later.drawbacks:
        return earlier.costs.on_device <= later.costs.on_device
    return all(a <= b for a, b in zip(earlier.drawbacks, later.drawbacks, strict=True))


def remedies(job: Job) -> list[Remedy]:
    """For a job that nothing fits. Each is enough on its own."""
    choices = list(_choices(job))
    found = []
    allowed = [choice for choice in choices if choice.fits_the_host(job)]
    # The least memory of all, and the least without any drawback.
    for some in (allowed, [choice for choice in allowed if not any(choice.drawbacks)]):
        least = min(some, key=_by_device_memory)
        found.append(Remedy({"memory": least.costs.on_device}, least.setting))
    if on_device := [choice for choice in choices if choice.costs.on_device <= job.memory]:
        least = min(on_device, key=lambda c: (c.costs.on_host, c.drawbacks, c.traffic))
        found.append(
            Remedy({"cpu_memory": least.costs.on_host * job.ranks_per_host}, least.setting)
        )
    elif (least := min(choices, key=_by_device_memory)) not in allowed:
        host = least.costs.on_host * job.ranks_per_host
        found.append(Remedy({"memory": least.costs.on_device, "cpu_memory": host}, least.setting))
    if job.dtype != "bf16" and (in_bf16 := fitting(replace(job, dtype="bf16"))):
        found.append(Remedy({"dtype": "bf16"}, _mildest(in_bf16)))
    hosts = 2 * job.hosts
    while (ranks := hosts * job.ranks_per_host) <= _MOST_RANKS:
        larger = replace(job, ranks=ranks, hosts=hosts)
        # Smaller shard groups only take more memory.
        widest = (c for c in _choices(larger, [ranks]) if c.fits(larger))
        if on_more := list(widest):
            found.append(Remedy({"ranks": ranks, "hosts": hosts}, _mildest(on_more)))
            break
        hosts *= 2
    return [remedy for number, remedy in enumerate(found) if remedy not in found[:number]]


def _by_device_memory(choice: Choice) -> tuple[object, ...]:
    return choice.costs.on_device, choice.drawbacks, choice.traffic


def _mildest(choices: list[Choice]) -> Setting:
    return min(choices, key=lambda c: (c.drawbacks, c.traffic)).setting


def _choices(job: Job, group_sizes: list[int] | None = None) -> Iterator[Choice]:
    whole_nodes = [n * job.ranks_per_host for n in range(1, job.hosts + 1) if job.hosts % n == 0]
    for layout in _layouts(job, group_sizes or whole_nodes):
        for offload, (master, state), exchange in product(
            _offloads(job), _compact_bits(job), _exchange_bits(job, layout)
        ):
            setting = replace(
                layout,
                offload=offload,
                master_bits=master,
                state_bits=state,
                exchange_bits=exchange,
            )
            yield Choice(setting, costs_of(job, setting))
            if setting.has_weights_on_disk:
                setting = replace(setting, offload_weights="cpu")
                yield Choice(setting, costs_of(job, setting))


def _layouts(job: Job, group_sizes: list[int]) -> Iterator[Setting]:
    """Stage 2 is first, so that the default wins a tie.

    `reshard_after` is not tried: stage 2 holds all weights too, and never sends more.
    """
    usual = Setting(2).group_size(job)
    for group in group_sizes:
        # Without `no_sync` or a second rank, stage 1 is stage 2.
        for stage in (2, 1, 3) if job.micro_batches > 1 and group > 1 else (2, 3):
            yield Setting(stage, None if group == usual else group)
    # Ranks that compress one by one would each send over their node's link.
    if job.ranks > 1 and not (job.is_compressed and job.reduces_natively):
        yield Setting(0)


def _offloads(job: Job) -> list[str | None]:
    return [None, *["cpu"] * (job.device != "cpu"), "disk"]


def _compact_bits(job: Job) -> list[tuple[int, int]]:
    """Returns pairs of `master_bits` and `state_bits`."""
    is_compact = job.optimizer is not None and not job.is_compressed
    masters = (32, 24, 16) if is_compact and job.dtype == "bf16" else (32,)
    return list(product(masters, (32, 16, 8) if is_compact else (32,)))


def _exchange_bits(job: Job, layout: Setting) -> tuple[int, ...]:
    """One group exchanges nothing, and a node's ranks would each send over its link."""
    group = layout.group_size(job)
    if group == job.ranks or (group < job.ranks_per_host and job.hosts > 1):
        return (32,)
    # 0/1 Adam has so few exact steps that 8 bits would save nothing.
    return (32, 16) if job.optimizer == "zerooneadam" else (32, 16, 8)
