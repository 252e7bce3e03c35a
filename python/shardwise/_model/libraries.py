"""What Transformers and peft know about their models. Neither is imported unless the model's is."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise._base import torch_compat
from shardwise._base.errors import InvalidInput
from shardwise._model.tensors import persistent_tensors, plain_name

Initialiser = tuple[list[torch.Tensor], Callable[[], object]]


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_pretrained(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def pretrained_model_in(model: nn.Module) -> Any:
    """Returns the outermost Transformers model, or None."""
    return next(filter(_is_pretrained, model.modules()), None)


def is_ignored_on_load(model: Any, name: str) -> bool:
    """Old files hold buffers that the model now computes."""
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"(inv_freq|position_ids)$"]
    return any(re.search(pattern, name) for pattern in patterns)


def generation_settings(model: Any, folder: Path) -> dict[str, Any]:
    """Returns those of the folder, such as its stop tokens, that the user has not set otherwise."""
    own = getattr(model, "generation_config", None)
    if own is None or not (folder / "generation_config.json").is_file():
        return {}
    default, saved = own.from_model_config(model.config), own.from_pretrained(folder)
    return {
        name: value
        for name, value in vars(saved).items()
        if getattr(own, name, None) == getattr(default, name, None)
    }


def initialisers(module: nn.Module, owner: Any = None) -> Iterator[Initialiser]:
    """Yields the meta tensors that no file holds and that need no weight, with what fills them."""
    owner = module if _is_pretrained(module) else owner
    tables = torch_compat.own_buffers(module)
    buffers = [tables.get(name) for name in torch_compat.non_persistent(module)]
    blank = [buffer for buffer in buffers if buffer is not None and buffer.is_meta]
    # The call would also start the module's weights anew, if they had memory.
    if owner is not None and blank and all(p.is_meta for p in module.parameters()):
        yield blank, partial(owner._init_weights, module)
    for child in module.children():
        yield from initialisers(child, owner)


def _adapter_configs(model: nn.Module) -> dict[str, Any]:
    return next((vars(m)["peft_config"] for m in model.modules() if "peft_config" in vars(m)), {})


def require_plain_base(model: nn.Module) -> None:
    for config in _adapter_configs(model).values():
        how = getattr(config, "init_lora_weights", True)
        if how not in (True, False, "gaussian", "orthogonal", "eva"):
            raise InvalidInput(
                f"init_lora_weights={how!r} rewrites the base's weights, and weights= would undo "
                "that; load the base with from_pretrained"
            )


def lora_initialisers(model: nn.Module) -> Iterator[Initialiser]:
    configs = _adapter_configs(model)
    layers: list[Any] = [
        m for m in model.modules() if _is_instance(m, "peft.tuners.lora", "LoraLayer")
    ]
    for layer in layers:
        for adapter in layer.r.keys() & configs.keys():
            # The other ways compute the adapter from the base's weights.
            if (how := configs[adapter].init_lora_weights) in (True, "gaussian"):
                pattern = re.compile(rf"lora_(embedding_)?[AB]\.{re.escape(adapter)}\b")
                own = [p for name, p in layer.named_parameters() if pattern.match(name)]
                if all(parameter.is_meta for parameter in own):
                    yield own, partial(layer.reset_lora_parameters, adapter, how)


def names_without_adapters(model: nn.Module) -> dict[str, torch.Tensor]:
    wrappers = re.compile(r"(?<=\.)(base_layer|original_module)\.")
    return {wrappers.sub("", plain_name(name)): t for name, t in persistent_tensors(model)}


def trained_copies(model: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields each tensor that peft has copied for `modules_to_save`, and its original."""
    names = dict(persistent_tensors(model))
    for name, tensor in names.items():
        original = re.sub(r"\.modules_to_save\.[^.]+\.", ".original_module.", name)
        if original != name and original in names:
            yield tensor, names[original]


def adapter_parameters(model: nn.Module) -> set[torch.Tensor]:
    found: set[torch.Tensor] = set()
    for module in model.modules():
        if _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
            found |= {p for n, p in module.named_parameters() if not n.startswith("base_layer.")}
    return found


def is_peft_model(model: nn.Module) -> bool:
    return _is_instance(model, "peft", "PeftModel")


def adapter_of(model: Any) -> tuple[str, dict[str, str]] | None:
    """Returns the text of the active adapter's config, and its file's name for each tensor."""
    if not is_peft_model(model) or model.active_peft_config.is_prompt_learning:
        return None
    from peft import get_peft_model_state_dict

    blanks = {
        plain_name(name): torch.empty_like(tensor, device="meta")
        for name, tensor in persistent_tensors(model)
    }
    chosen = get_peft_model_state_dict(
        model, blanks, model.active_adapter, save_embedding_layers=False
    )
    names = {id(blank): name for name, blank in blanks.items()}
    if not all(id(blank) in names for blank in chosen.values()):
        return None  # The file holds something that is computed from the tensors.
    config = model.active_peft_config.to_dict() | {"inference_mode": True}
    text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
    return text, {names[id(blank)]: key for key, blank in chosen.items()}
