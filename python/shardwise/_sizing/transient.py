"""The most bytes that a rank holds for a while, besides its weights, state and sums.

The sizes of messages follow src/engine/plan/plan.cpp and src/engine/grads/reducer.cpp.
"""

import math

from shardwise._sizing.job import Job, Setting
from shardwise._sizing.native import core

_FLOAT = 4
_USUAL_BUCKET = 2**22
_LEAST_BUCKET_PER_RANK = 2**15
_BUCKETS_ON_A_GPU = 32
_LARGEST_DISK_ARRAY = 2**22
_ALIGNMENT = 128


def gathered_weights(job: Job, setting: Setting) -> int:
    """The next block is still a message, and counts among the buffers."""
    return _item(job) * (job.model.root + job.model.largest_block) if setting.stage == 3 else 0


def unsent_gradients(job: Job, setting: Setting) -> int:
    """Autograd makes whole gradients, which wait until their bucket is full."""
    if setting.stage == 3:
        return gathered_weights(job, setting)
    return _item(job) * min(job.model.parameters, job.model.largest_tensor + _bucket(job, setting))


def owners_gradients(job: Job, setting: Setting) -> int:
    """An optimizer that is not built in steps on fp32 copies of its own tensors' sums. Muon
    has its shard of the directions in bf16."""
    item = {None: _FLOAT, "muon": 2}.get(job.optimizer, 0)
    return item * job.model.parameters // setting.group_size(job)


def resident_state(job: Job) -> int:
    """Of state on disk, an optimizer that is not built in has a few whole tensors in memory."""
    return max(core.LEAST_RESIDENT_BYTES, core.RESIDENT_ARRAYS * _FLOAT * job.model.largest_tensor)


def message_buffers(job: Job, setting: Setting) -> int:
    """For gradients on their way, one bucket of weights, and at stage 3 the next block."""
    ranks = setting.reducing_ranks(job)
    if ranks == 1:
        return 0
    bucket, in_flight = _bucket(job, setting), _in_flight(job, setting)
    if job.reduces_natively:
        gradients = _FLOAT * bucket * (1 + 1 / ranks)
    else:
        has_local_sums = setting.stage < 2 and job.micro_batches > 1
        gradients = 2 * (_FLOAT if has_local_sums else _item(job)) * bucket * (1 - 1 / ranks)
    # An optimizer that is not built in has each bucket's sums sent on to the tensors' owners.
    to_owners = 0 if job.optimizer else in_flight * _FLOAT * bucket * (1 + 1 / ranks)
    weights = _item(job) * bucket
    prefetched = math.ceil(job.model.largest_block / bucket) if setting.stage == 3 else 0
    return math.ceil(max(in_flight * gradients, to_owners) + (1 + prefetched) * weights)


def exchange_buffers(job: Job, setting: Setting) -> int:
    """For the sums that shard groups exchange. Offload moves them to the host with the sums."""
    group = setting.reducing_ranks(job)
    if group == job.ranks:
        return 0
    return _in_flight(job, setting) * _FLOAT * _bucket(job, setting) // group


def _item(job: Job) -> int:
    return _FLOAT if job.dtype == "fp32" else 2


def _in_flight(job: Job, setting: Setting) -> int:
    """Returns the number of buckets, with the one that is being packed."""
    most = 3 if job.device == "cpu" else 2
    if setting.stage == 3:
        return most
    return min(most, math.ceil(job.model.parameters / _bucket(job, setting)))


def _bucket(job: Job, setting: Setting) -> int:
    """Returns the elements of the largest one."""
    model = job.model
    size = max(_USUAL_BUCKET, _LEAST_BUCKET_PER_RANK * job.ranks)
    if job.device != "cpu" and not job.is_compressed:
        block = model.largest_block if setting.stage == 3 else 0
        size = max(size, model.parameters // _BUCKETS_ON_A_GPU, block)
    if setting.offload == "disk":
        size = min(size, _LARGEST_DISK_ARRAY * setting.group_size(job))
    # At stage 3 no bucket holds parts of two units.
    size = min(
        size, max(model.root, model.largest_block) if setting.stage == 3 else model.parameters
    )
    unit = _ALIGNMENT * job.ranks
    return math.ceil(size / unit) * unit
