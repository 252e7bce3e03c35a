"""From a DeepSpeed checkpoint to one of ours, through the writer behind `save`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._api.shard import shard
from shardwise._base.errors import InvalidInput
from shardwise._base.loss_scale import DynamicLossScale
from shardwise._base.native import HALF, core
from shardwise._base.text import counted
from shardwise._checkpoint.encoding.attachments import Attachments
from shardwise._checkpoint.encoding.codec import Encoder
from shardwise._distributed.transport import is_launched
from shardwise.deepspeed._engine.checkpoints import Progress, read_latest, write_latest
from shardwise.deepspeed._import.rebuild import Scratch, rebuild_model, rebuild_optimizer
from shardwise.deepspeed._import.shards import Shards
from shardwise.deepspeed._import.unpickle import Inert

# What is left of a model_states file is the client's.
_DEEPSPEEDS_OWN = """
    buffer_names checkpoint_parallel_dimensions csr_tensor_module_names data_sampler dp_world_size
    ds_config ds_version frozen_param_fragments frozen_param_shapes global_samples global_steps
    lr_scheduler module mp_world_size optimizer param_shapes random_ltd shared_params skipped_steps
    sparse_tensor_module_names universal_checkpoint_info
""".split()  # noqa: SIM905
_SIGNS_OF_DAMAGE = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


def import_checkpoint(source: Path, root: Path, tag: str | None, rule: str | None) -> list[str]:
    """Writes `root/tag`, and returns lines to print. `source` holds the tags, or is one of them."""
    if is_launched():
        raise InvalidInput("this is one process's work; run it without a launcher or WORLD_SIZE")
    folder = tag_folder(source, tag)
    notes: list[str] = []
    with _reading(folder):
        shards = Shards(folder)
        decoupled = _is_decoupled(shards, notes) if rule is None else rule == "adamw"
        target = root / folder.name
        root.mkdir(parents=True, exist_ok=True)
        near = root if core.takes_writes_at_offsets(root) else Path(tempfile.gettempdir())
        if near != root:
            notes.append(f"'{root}' writes only in order, so scratch files went to TMPDIR, {near}")
        with tempfile.TemporaryDirectory(dir=near, prefix=".importing-") as scratch:
            summary = _convert(shards, Path(scratch), target, notes, decoupled=decoupled)
        if read_latest(root) is None or read_latest(source) == folder.name:
            write_latest(root, folder.name)
    return [f"wrote {target}: {summary}", *(f"note: {note}" for note in notes)]


def fp32_weights(folder: Path, *, frozen: bool) -> dict[str, torch.Tensor]:
    """The model's `state_dict()`, with masters for its weights."""
    with _reading(folder):
        model = rebuild_model(Shards(folder), _in_fp32, notes=[])
    return {
        name: value.detach().to(_widened(value.dtype))
        for name, value in model.state_dict(keep_vars=True).items()
        if frozen or value.requires_grad or not isinstance(value, nn.Parameter)
    }


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def _in_fp32(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=_widened(dtype))


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, OSError) as error:
        raise InvalidInput(f"cannot import '{folder}': {error}") from error
    except _SIGNS_OF_DAMAGE as error:
        raise InvalidInput(
            f"cannot import '{folder}': it is damaged, or not laid out as DeepSpeed 0.19 does it "
            f"({type(error).__name__}: {str(error)[:200]})"
        ) from error


def tag_folder(source: Path, tag: str | None) -> Path:
    if not source.is_dir():
        raise InvalidInput(f"'{source}' is not a folder")
    if tag is None and any(source.glob("*model_states.pt")):
        return source.resolve()
    if (tag := tag or read_latest(source)) is None:
        raise InvalidInput(f"'{source}' has no file 'latest'; name a checkpoint in it with --tag")
    if Path(tag).name != tag or tag == ".." or not (source / tag).is_dir():
        raise InvalidInput(f"'{source}' has no folder for the tag {tag[:200]!r}")
    return source / tag


def _is_decoupled(shards: Shards, notes: list[str]) -> bool:
    if (flag := shards.groups[0].get("decoupled_weight_decay")) is not None:
        return bool(flag)
    section = (shards.model.get("ds_config") or {}).get("optimizer") or {}
    if (name := str(section.get("type")).lower()) in ("adam", "adamw"):
        return name == "adamw" or bool((section.get("params") or {}).get("adam_w_mode", True))
    notes.append("it does not say how the weights decayed; if not as in AdamW, pass --rule adam")
    return True


def _convert(
    shards: Shards, folder: Path, target: Path, notes: list[str], *, decoupled: bool
) -> str:
    scratch = Scratch(folder)
    model = rebuild_model(shards, scratch.empty, notes)
    optimizer = rebuild_optimizer(shards, model, scratch, decoupled=decoupled)
    progress = _progress(shards.model, notes)
    scale = _loss_scale(shards)
    sharded = shard(
        model, optimizer, loss_scale=scale, offload="disk", offload_dir=folder, verbose=False
    )
    try:
        if isinstance(scale, DynamicLossScale):
            core.resume_loss_scale(sharded._engine, scale.initial, _clean_steps(shards))
        sharded.save(target, vars(progress))
    finally:
        sharded.close()
    count = sum(parameter.numel() for parameter in model.parameters())
    return (
        f"{count:,} parameters and {'AdamW' if decoupled else 'Adam'}'s state "
        f"at step {progress.global_steps}, from {counted(shards.ranks, 'rank')}"
    )


def _loss_scale(shards: Shards) -> DynamicLossScale | float:
    """A fixed scale is not part of a checkpoint."""
    scaler = shards.first.get("loss_scaler")
    if not shards.first.get("dynamic_loss_scale") or not isinstance(scaler, Inert):
        return 1
    scale = float(scaler.fields["cur_scale"])
    credit = max(1, int(scaler.fields.get("cur_hysteresis", 1)))
    return DynamicLossScale(initial=scale, hysteresis=credit, minimum=min(1, scale))


def _clean_steps(shards: Shards) -> int:
    """Since the last overflow. They decide when a dynamic scale doubles."""
    scaler = shards.first["loss_scaler"].fields
    return max(0, int(scaler.get("cur_iter", 0)) - int(scaler.get("last_overflow_iter", -1)) - 1)


def _progress(saved: dict[str, Any], notes: list[str]) -> Progress:
    def is_kept(what: str, value: Any) -> bool:
        try:
            Encoder(Attachments(), what).encode(value, what)
        except InvalidInput:
            notes.append(
                f"{what} holds an object that only its own code could make, and was left out"
            )
            return False
        return True

    scheduler = saved.get("lr_scheduler")
    return Progress(
        global_steps=int(saved["global_steps"]),
        global_samples=int(saved.get("global_samples", 0)),
        skipped_steps=int(saved["skipped_steps"]),
        lr_scheduler=scheduler if is_kept("the scheduler's state", scheduler) else None,
        client_state={
            key: value
            for key, value in saved.items()
            if key not in _DEEPSPEEDS_OWN and is_kept(f"client_state[{key!r}]", value)
        },
    )
