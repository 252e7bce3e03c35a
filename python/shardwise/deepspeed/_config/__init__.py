"""A DeepSpeed config, checked and completed. Nothing here imports torch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from shardwise._base.errors import InvalidInput
from shardwise._base.loss_scale import DynamicLossScale
from shardwise._base.text import printable
from shardwise._sizing.job import COMPRESSED
from shardwise.deepspeed._config.batch import BATCH_KEYS, Batch
from shardwise.deepspeed._config.keys import AUTO, REQUIRED, Fate
from shardwise.deepspeed._config.source import Source, read
from shardwise.deepspeed._config.walk import Walk

STAGE = "zero_optimization.stage"
_STATE_DEVICE = "zero_optimization.offload_optimizer.device"
_STATE_FOLDER = "zero_optimization.offload_optimizer.nvme_path"
_WEIGHT_DEVICE = "zero_optimization.offload_param.device"
_WEIGHT_FOLDER = "zero_optimization.offload_param.nvme_path"
_GROUP_SIZE = "zero_optimization.mics_shard_size"
_WIRE = "communication_data_type"
# Each of these keys sets its keyword of `shard` to 16.
BITS_KEYS = {
    "master_bits": "bf16.bf16_master_weights_and_grads",
    "state_bits": "bf16.bf16_optimizer_states",
    "exchange_bits": _WIRE,
}
_DTYPES = {
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
}


class Config:
    """Values by their paths, such as `config["fp16.enabled"]`. One that is "auto" reads as its
    default until it is filled in."""

    def __init__(self, source: Source) -> None:
        is_file = isinstance(source, str | os.PathLike)
        self.title = f"the config '{printable(source)[:200]}'" if is_file else "the config"
        with self.naming_errors():
            self.document = read(source)
            findings = Walk(self.document)
            self.optimizer, self.scheduler = findings.optimizer, findings.scheduler
            self.given, self.no_effect = findings.given, findings.no_effect
            # No trainer has a value for these, so "auto" leaves them off.
            for path in set(BITS_KEYS.values()).intersection(self.auto):
                del self.given[path]
            self._keys = {p: key for p, key in findings.keys.items() if key.fate is Fate.HONOURED}
            self._check()

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """For work whose errors are this config's."""
        try:
            yield
        except InvalidInput as error:
            raise InvalidInput(f"{self.title}: {error}") from None

    def __getitem__(self, path: str) -> Any:
        value = self.given.get(path, AUTO)
        return self._default(path) if value is AUTO else value

    def _default(self, path: str) -> Any:
        # DeepSpeed hands this case to torch.optim.AdamW, and so gets that class's default.
        by_torch = self.given.get("optimizer.params.torch_adam") is True
        if path == "optimizer.params.weight_decay" and by_torch and self.rule == "adamw":
            return 0.01
        return self._keys[path].default

    @property
    def auto(self) -> list[str]:
        return [path for path, value in self.given.items() if value is AUTO]

    @property
    def defaults(self) -> dict[str, Any]:
        """Those that bear on the run."""
        idle = [f"{name}." for name in ("fp16", "torch_autocast") if not self[f"{name}.enabled"]]
        return {
            path: self[path]
            for path in self._keys
            if path not in self.given and self[path] is not None
            if path.endswith(".enabled") or not path.startswith(tuple(idle))
        }

    def fill(self, values: Mapping[str, tuple[Any, str]], *, where_absent: bool = False) -> None:
        """Takes a trainer's values, each with its name there. One that is given must agree."""
        conflicts = []
        for path, (value, origin) in values.items():
            if path not in self._keys or not (where_absent or path in self.given):
                continue
            if self.given.get(path, AUTO) is AUTO:
                self.given[path] = value
            elif self.given[path] != value:
                conflicts.append(f"{path} is {self.given[path]}, but {origin} is {value}")
        with self.naming_errors():
            if conflicts:
                raise InvalidInput("; ".join(conflicts) + '. Make them agree, or write "auto"')
            self._check()

    def require_filled(self, advice: str) -> None:
        if self.auto:
            raise InvalidInput(f'{self.title}: {", ".join(self.auto)} cannot be "auto" {advice}')

    def params(self, section: str) -> dict[str, Any]:
        """The arguments of the optimizer's or the scheduler's class."""
        prefix = f"{section}.params."
        paths = [path for path in self._keys if path.startswith(prefix)]
        params = {path.removeprefix(prefix): self[path] for path in paths}
        params.pop("torch_adam", None)
        return params

    def batch(self, ranks: int) -> Batch:
        total, micro, accumulation = (self[path] for path in BATCH_KEYS)
        with self.naming_errors():
            return Batch.solve(total, micro, accumulation, ranks)

    @property
    def rule(self) -> str:
        """Empty unless the config has an optimizer that runs on a built-in rule."""
        if self.given.get("optimizer.params.adam_w_mode") is False:
            return "adam"
        return self.optimizer.rule if self.optimizer else ""

    @property
    def precision(self) -> str | None:
        """What the weights are cast to, if anything."""
        return next((name for name in ("fp16", "bf16") if self[f"{name}.enabled"]), None)

    def dtype(self, path: str) -> str | None:
        """As "fp32", "fp16" or "bf16"."""
        name: str | None = self[path]
        return name and _DTYPES.get(name, name)

    @property
    def offload(self) -> tuple[str | None, str]:
        """The keyword of `shard`, and the reason for it."""
        if self[_STATE_DEVICE] != "none":
            device = self[_STATE_DEVICE]
            return ("cpu" if device == "cpu" else "disk"), f"offload_optimizer.device is {device}"
        if self[_WEIGHT_DEVICE] != "none" and self[STAGE] == 3:
            device = self[_WEIGHT_DEVICE]
            return "cpu", f"offload_param.device is {device}, which takes the state off the GPU too"
        if self.optimizer and self.optimizer.wants_cpu:
            return "cpu", f"optimizer.type is {self['optimizer.type']}"
        return None, "nothing is offloaded"

    @property
    def offload_weights(self) -> str | None:
        """Where stage 3's weight shards are, if they are offloaded."""
        if self[STAGE] != 3 or self.offload[0] is None:
            return None
        return "disk" if self[_WEIGHT_DEVICE] == "nvme" else "cpu"

    @property
    def offload_dir(self) -> str | None:
        if self.offload[0] == "disk":
            return cast(str, self[_STATE_FOLDER])
        return self[_WEIGHT_FOLDER] if self.offload_weights == "disk" else None

    @property
    def loss_scale(self) -> DynamicLossScale | float | None:
        if self.precision != "fp16":
            return None
        return self["fp16.loss_scale"] or DynamicLossScale(
            initial=2.0 ** self["fp16.initial_scale_power"],
            window=self["fp16.loss_scale_window"],
            hysteresis=max(1, self["fp16.hysteresis"]),
            minimum=self["fp16.min_loss_scale"],
        )

    @property
    def bits(self) -> dict[str, int]:
        """The keywords of `shard` that change the maths."""
        is_on = {path: self[path] for path in BITS_KEYS.values()}
        is_on[_WIRE] = self.dtype(_WIRE) == "bf16" and self._has_shard_groups
        return {keyword: 16 for keyword, path in BITS_KEYS.items() if is_on[path]}

    @property
    def _is_compressed(self) -> bool:
        return self.rule in COMPRESSED

    @property
    def _has_shard_groups(self) -> bool:
        return self[STAGE] == 0 or (self[_GROUP_SIZE] or 0) > 0 or self._is_compressed

    def sharding(self, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The keywords of `shard`: the config's, and `more` that a config cannot express."""
        (offload, _), weights = self.offload, self.offload_weights
        group_size = self[_GROUP_SIZE] or 0
        keywords = {
            "stage": self[STAGE],
            "clip_norm": self["gradient_clipping"] or None,
            "loss_scale": self.loss_scale,
            "offload": offload,
            "offload_dir": self.offload_dir,
            **({"offload_weights": weights} if weights not in (None, offload) else {}),
            **({"shard_group_size": group_size} if group_size > 0 else {}),
            **self.bits,
        }
        if twice := sorted(keywords.keys() & (more or {}).keys()):
            raise InvalidInput(f"sharding has {', '.join(twice)}, which {self.title} decides")
        return {**keywords, **(more or {})}

    def notes(self) -> list[str]:
        """To print once, below the plan."""
        notes = []
        if self.optimizer and self.optimizer.name == "Adam" and self.rule == "adamw":
            notes.append('the type "Adam" means AdamW, since adam_w_mode is true')
        if clipping := self.assumed_clipping():
            notes.append(clipping)
        notes += self.rounding()
        notes += self.offload_differences()
        if self.no_effect:
            notes.append("these keys have no effect here: " + ", ".join(self.no_effect))
        return notes

    def rounding(self) -> list[str]:
        return [
            f"{BITS_KEYS[keyword]} means {keyword}={bits}, which changes the maths"
            for keyword, bits in self.bits.items()
        ]

    def offload_differences(self) -> list[str]:
        """Says what is kept elsewhere than under DeepSpeed."""
        if self.offload_weights is None:
            return []
        state, weights = self[_STATE_DEVICE], self[_WEIGHT_DEVICE]
        if weights == "none":
            return ["offload_param is off, but the weight shards go to host memory with the update"]
        if state == "none":
            return ["offload_optimizer is off, but any state goes to host memory with the update"]
        folders = {os.path.normpath(self[path] or "") for path in (_STATE_FOLDER, _WEIGHT_FOLDER)}
        if state == weights == "nvme" and len(folders) > 1:
            return ["a rank has one folder, so the weights are in offload_optimizer.nvme_path too"]
        return []

    def assumed_clipping(self) -> str | None:
        """A config that is silent on clipping may well have been written to have none."""
        if "gradient_clipping" in self.document or not (limit := self["gradient_clipping"]):
            return None
        origin = "max_grad_norm" if "gradient_clipping" in self.given else "the default"
        remedy = "set max_grad_norm to 0" if "gradient_clipping" in self.given else "write 0"
        return (
            f"gradient_clipping is left out, so gradients are clipped to {limit:g}, {origin}. "
            f"Before DeepSpeed 0.19.3 such a config did not clip; for that, {remedy}"
        )

    def _check(self) -> None:
        """What no single key shows."""
        for path, key in self._keys.items():
            if key.default is REQUIRED and path not in self.given:
                raise InvalidInput(f"{path} is missing")
        self._check_precision()
        self._check_bits()
        self._check_offload()

    def _check_precision(self) -> None:
        if self["fp16.enabled"] and self["bf16.enabled"]:
            raise InvalidInput("fp16 and bf16 are both enabled; choose one")
        is_open = {"fp16.enabled", "bf16.enabled"}.intersection(self.auto)
        wanted, actual = self.dtype("data_types.param_dtype"), self.precision or "fp32"
        if wanted not in (None, actual) and not is_open:
            raise InvalidInput(
                f"data_types.param_dtype is {wanted}, but the fp16 and bf16 sections give {actual}"
            )
        scale = self.loss_scale
        if isinstance(scale, DynamicLossScale) and scale.minimum > scale.initial:
            raise InvalidInput("fp16.min_loss_scale is above 2 to the fp16.initial_scale_power")

    def _check_bits(self) -> None:
        for path in (BITS_KEYS[keyword] for keyword in self.bits if keyword != "exchange_bits"):
            if not self["bf16.enabled"] and "bf16.enabled" not in self.auto:
                raise InvalidInput(f"{path} is true, but bf16.enabled is not; change one")
            if self.optimizer and (self._is_compressed or not self.rule):
                raise InvalidInput(
                    f"{path} is true, but {self.optimizer.name} keeps masters and state in fp32; "
                    "remove the key, or use an optimizer such as AdamW or Lamb"
                )
        self.no_effect.pop(_WIRE, None)
        if self.dtype(_WIRE) == "fp16":
            self.no_effect[_WIRE] = "gradients are never rounded to fp16, which can overflow"
        elif self.dtype(_WIRE) == "bf16" and not self._has_shard_groups:
            self.no_effect[_WIRE] = "only shard groups round what they exchange, and there is one"

    def _check_offload(self) -> None:
        if self[_WEIGHT_DEVICE] != "none" and self[STAGE] < 3 and STAGE not in self.auto:
            self.no_effect[_WEIGHT_DEVICE] = "weights are whole below stage 3"
        elif self[_WEIGHT_DEVICE] == "nvme" and _WEIGHT_FOLDER not in self.given:
            raise InvalidInput(f"{_WEIGHT_DEVICE} is nvme, so {_WEIGHT_FOLDER} must name a folder")
        if self[_STATE_DEVICE] == "nvme" and _STATE_FOLDER not in self.given:
            raise InvalidInput(f"{_STATE_DEVICE} is nvme, so {_STATE_FOLDER} must name a folder")
        if self.optimizer and self.optimizer.wants_cpu and self.given.get(_STATE_DEVICE) == "none":
            raise InvalidInput(
                f"optimizer.type {self['optimizer.type']} steps on the CPU, "
                f"but {_STATE_DEVICE} is none; change one"
            )
