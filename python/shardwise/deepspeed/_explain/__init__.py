"""What a config will run, and what that costs each rank."""

from dataclasses import dataclass, field
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._base.text import counted
from shardwise._sizing.native import core
from shardwise.deepspeed._config import STAGE, Config
from shardwise.deepspeed._config.batch import BATCH_KEYS

_USUAL_RANKS = 8
_USUAL_PARAMETERS = 10**9


@dataclass(frozen=True)
class Job:
    """What a config does not say. Whatever is None is assumed."""

    ranks: int | None = None
    hosts: int = 1
    parameters: int | None = None
    root_parameters: int = 0


@dataclass
class Explanation:
    optimizer: str | None
    """The config's type. None if the script brings its own."""
    rule: str
    kernel: str
    kernel_reason: str
    scheduler: str | None
    stage: int
    offload: str | None
    offload_weights: str | None
    offload_notes: list[str]
    """What is kept elsewhere than under DeepSpeed."""
    weights: str
    bits: dict[str, int]
    """The keywords of `shard` that change the maths."""
    ranks: int
    hosts: int
    parameters: int
    batch: dict[str, int | str]
    bytes_per_rank: dict[str, int]
    bytes_sent_per_step: int
    bytes_sent_per_compressed_step: int | None
    given: dict[str, Any]
    defaults: dict[str, Any]
    left_to_the_trainer: list[str]
    no_effect: dict[str, str]
    assumptions: list[str] = field(default_factory=list)


def explain(config: Config, job: Job) -> Explanation:
    assumptions: list[str] = []
    ranks = job.ranks or _assumed_ranks(config, job.hosts, assumptions)
    batch = _batch(config, ranks)
    offload, reason = config.offload
    estimate, rule = _estimate(config, job, ranks, batch[BATCH_KEYS[2]], assumptions)
    if "optimizer.params.weight_decay" in config.auto:
        rule = rule.replace("no weight decay", "weight decay left to the trainer")
    if config.auto:
        assumptions.append('the figures take the default for each "auto" value')
    if clipping := config.assumed_clipping():
        assumptions.append(clipping)
    memory = estimate.memory
    return Explanation(
        optimizer=config["optimizer.type"],
        rule=rule,
        kernel=_kernel(config, offload),
        kernel_reason=reason,
        scheduler=config.scheduler.name if config.scheduler else None,
        stage=config[STAGE],
        offload=offload,
        offload_weights=config.offload_weights,
        offload_notes=config.offload_differences(),
        weights=_weights(config),
        bits=config.bits,
        ranks=ranks,
        hosts=job.hosts,
        parameters=job.parameters or _USUAL_PARAMETERS,
        batch=batch,
        bytes_per_rank={name: getattr(memory, name) for name in ("weights", "state", "gradients")},
        bytes_sent_per_step=estimate.bytes_sent,
        bytes_sent_per_compressed_step=estimate.compressed_bytes_sent,
        given={path: config[path] for path in sorted(config.given.keys() - set(config.auto))},
        defaults=config.defaults,
        left_to_the_trainer=config.auto,
        no_effect=config.no_effect,
        assumptions=assumptions,
    )


def _assumed_ranks(config: Config, hosts: int, assumptions: list[str]) -> int:
    total, micro, accumulation = (config[path] for path in BATCH_KEYS)
    per_rank = (micro or 1) * (accumulation or 1)
    if total and micro and accumulation:
        if total % per_rank:
            raise InvalidInput(
                f"{config.title}: no number of ranks fits, since {BATCH_KEYS[0]} ({total}) is not "
                f"a multiple of {BATCH_KEYS[1]} ({micro}) times {BATCH_KEYS[2]} ({accumulation})"
            )
        ranks, why = total // per_rank, "the only number that the batch sizes allow"
    else:
        group = max(1, config["zero_optimization.mics_shard_size"] or 1)
        counts = [hosts * n for n in range(_USUAL_RANKS, 0, -1)] + [hosts * group]
        fitting = (n for n in counts if n % group == 0 and (total or 0) % (per_rank * n) == 0)
        ranks, why = next(fitting, hosts), "--ranks gives another number"
    assumptions.append(f"{counted(ranks, 'rank')} ({why})")
    return int(ranks)


def _batch(config: Config, ranks: int) -> dict[str, int | str]:
    is_open = set(BATCH_KEYS).intersection(config.auto)
    if is_open and sum(config[path] is not None for path in BATCH_KEYS) < 2:
        return {path: config[path] or "auto" for path in BATCH_KEYS}
    batch = config.batch(ranks)
    return dict(zip(BATCH_KEYS, (batch.total, batch.micro, batch.accumulation), strict=True))


def _weights(config: Config) -> str:
    """Without masters they must be bf16, even if a trainer has yet to say so."""
    return "bf16" if "master_bits" in config.bits else config.precision or "fp32"


def _kernel(config: Config, offload: str | None) -> str:
    if config.optimizer and not config.rule:
        where = "the CPU" if offload else "the weights' device"
        return f"torch operations on whole tensors, on {where}"
    return "CPU kernel" if offload else "CUDA kernel on a GPU and CPU kernel without one"


def _estimate(
    config: Config, job: Job, ranks: int, accumulation: int | str, assumptions: list[str]
) -> tuple[core.Estimate, str]:
    """Also returns the rule in words."""
    parameters = job.parameters or _USUAL_PARAMETERS
    if job.parameters is None:
        assumptions.append(
            f"{parameters:,} parameters, all trainable (--params gives another number)"
        )
    if job.root_parameters > parameters:
        raise InvalidInput("--root-params cannot be above --params")
    if config[STAGE] == 3 and not job.root_parameters:
        assumptions.append("every weight is gathered twice per micro-batch (see --root-params)")
    if config.optimizer is None:
        assumptions.append("the script's optimizer is AdamW")
    rule = config.rule if config.optimizer else "adamw"
    if rule == "muon":
        assumptions.append("all parameters are Muon's; each of AdamW's has twice the state")
        assumptions.append("Muon's matrices travel in bf16, as on a GPU; on a CPU they do in fp32")

    options = core.Options()
    options.stage = config[STAGE]
    for keyword, bits in config.bits.items():
        setattr(options, keyword, bits)
    with config.naming_errors():
        if (group_size := config.sharding().get("shard_group_size")) is not None:
            options.shard_group_size = min(group_size, 2**30)
        if ranks > 2**20:
            raise InvalidInput(f"{ranks:,} ranks are more than shardwise takes")
        text, state_bytes = ("", 0.0) if rule else _custom_optimizer(config, assumptions)
        workload = core.Workload(
            parameters=parameters,
            dtype=core.DType[_weights(config)],
            root_parameters=job.root_parameters,
            ranks=ranks,
            nodes=job.hosts,
            micro_batches=accumulation if isinstance(accumulation, int) else 1,
            rule=rule,
            settings=_settings(rule, config.params("optimizer")) if rule else {},
            state_bytes_per_parameter=state_bytes,
        )
        estimate = core.estimate(workload, options)
    if config.optimizer is None:
        return estimate, "the script's own optimizer"
    if core.CompressedRule.named(rule) and estimate.compressed_bytes_sent is None:
        assumptions.append(
            "nothing is compressed: that takes several ranks at stage 0, or else several --hosts"
        )
    return estimate, text or estimate.rule


def _settings(rule: str, params: dict[str, Any]) -> dict[str, float]:
    """By the core's names."""
    if "betas" in params:
        params["beta1"], params["beta2"] = params["betas"]
    params |= {f"lookahead_{name}": params[name] for name in ("alpha", "k") if name in params}
    known = (core.CompressedRule.named(rule) or core.Rule.named(rule)).settings
    return {name: float(params[name]) for name in known if params.get(name) is not None}


def _custom_optimizer(config: Config, assumptions: list[str]) -> tuple[str, float]:
    """Its rule in words, and its bytes of state per parameter."""
    assert config.optimizer is not None
    assumptions.append("whole tensors divide evenly among the ranks")

    import torch

    from shardwise.deepspeed._build import make_optimizer

    sample = torch.nn.Linear(1024, 1024, bias=False)
    sample.weight.grad = torch.ones_like(sample.weight)
    optimizer = make_optimizer(config, sample, None)
    optimizer.step()
    state = optimizer.state[sample.weight].values()
    size = sum(value.nbytes for value in state if isinstance(value, torch.Tensor))
    return f"torch.optim.{config.optimizer.name}", size / sample.weight.numel()
