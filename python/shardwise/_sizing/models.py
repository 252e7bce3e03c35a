"""A model's sizes, from a count of parameters or from a Hugging Face config."""

import json
import tempfile
from pathlib import Path
from typing import Any

from shardwise._base.errors import InvalidInput
from shardwise._base.text import printable
from shardwise._sizing.job import Model

_MOST_BYTES = 16 * 2**20
_MOST_LAYERS = 10_000
_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_BY_COUNT = "give its size with --params instead"

# A usual transformer has 12 width² parameters in a block, and a block for each 128 of its width.
_WIDTH_PER_BLOCK = 128
_VOCABULARY = 128_000


def from_counts(
    parameters: int, gathered_once: int | None, block: int | None, assumptions: list[str]
) -> Model:
    """`gathered_once` counts the root and the last block. Whatever is None is assumed."""
    width = (parameters * _WIDTH_PER_BLOCK / 12) ** (1 / 3)
    if (gathered_once or 0) > parameters:
        raise InvalidInput("--root-params cannot be above --params")
    if (block or 0) > (gathered_once or parameters):
        limit = "--root-params, which includes a block" if gathered_once else "--params"
        raise InvalidInput(f"--block-params cannot be above {limit}")
    guessed = []
    if block is None:
        block = max(1, min(round(12 * width**2), (gathered_once or parameters) // 2))
        guessed.append(f"{block:,} parameters in a block (--block-params)")
    if gathered_once is None:
        gathered_once = block + min(round(2 * _VOCABULARY * width), (parameters - block) // 3)
        guessed.append(f"{gathered_once:,} outside the blocks or in the last (--root-params)")
    if guessed:
        assumptions.append(f"a usual transformer, with {' and '.join(guessed)}")
    root = gathered_once - block
    return Model(None, parameters, root, block, block, largest_tensor=max(root, block))


def is_model(path: Path) -> bool:
    try:
        _read(_config_file(path))
    except (InvalidInput, OSError):
        return False
    return True


def from_config(path: Path, assumptions: list[str]) -> tuple[Model, str | None]:
    """Also returns the dtype that the config names, if any."""
    try:
        document = _read(_config_file(path))
        model = _sizes_of(_build(document, assumptions))
    except (InvalidInput, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(f"the model '{printable(path)}': {cause}") from None
    if document.get("quantization_config"):
        assumptions.append("the weights are not quantized, though the config's are")
    return model, _dtype_in(document) or _dtype_in(document.get("text_config"))


def _dtype_in(section: Any) -> str | None:
    if not isinstance(section, dict):
        return None
    return _DTYPES.get(str(section.get("dtype") or section.get("torch_dtype")))


def _config_file(path: Path) -> Path:
    if not path.exists():
        raise InvalidInput(
            "there is no such file or folder. For a model on the Hub, "
            "`hf download NAME config.json` fetches its config"
        )
    if not path.is_dir():
        return path
    # This is a model's folder in the Hub's cache.
    if (main := path / "refs/main").is_file():
        path = path / "snapshots" / main.read_text(errors="replace").strip()
    for name in ("config.json", "adapter_config.json"):
        if (path / name).is_file():
            return path / name
    inner = min(path.glob("*/config.json"), default=None)
    hint = f"; name a folder inside it, such as '{printable(inner.parent)}'" if inner else ""
    raise InvalidInput(f"the folder has no config.json{hint}")


def _read(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        content = opened.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise InvalidInput("it is too large for a config; name the model's config.json or folder")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{printable(file.name)} is not JSON in UTF-8: {error}") from None
    if isinstance(document, dict) and "peft_type" in document:
        raise InvalidInput(
            f"it is an adapter for {document.get('base_model_name_or_path')!r}, but the figures "
            "are for training all weights; for those, name the base model"
        )
    if not isinstance(document, dict) or not isinstance(document.get("model_type"), str):
        raise InvalidInput(
            "it has no model_type, so it is no config of a Transformers model. For another "
            f"model, {_BY_COUNT}; for a DeepSpeed config, leave out --memory"
        )
    return document


def _build(document: dict[str, Any], assumptions: list[str]) -> Any:
    """On the meta device, and only from classes of Transformers: no code of the model's runs."""
    import torch

    try:
        import transformers
    except ImportError:
        raise InvalidInput(f"reading it takes `pip install transformers`; or {_BY_COUNT}") from None

    if document["model_type"] not in transformers.CONFIG_MAPPING:
        raise InvalidInput(
            f"transformers {transformers.__version__} does not have the model_type "
            f"{document['model_type'][:80]!r}, and a model's own code is not run; {_BY_COUNT}"
        )
    # The attention kernel changes no weight, and may not be installed here.
    wanted = {key: value for key, value in document.items() if "attn_implementation" not in key}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        # Transformers updates old configs as it reads them, but reads only plain UTF-8.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(wanted))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        layers = getattr(config.get_text_config(), "num_hidden_layers", None)
        if isinstance(layers, int) and not 0 <= layers <= _MOST_LAYERS:
            raise ValueError(f"it has {layers:,} layers")
        with torch.device("meta"):
            return _instance(transformers, config, assumptions)
    except Exception as error:  # Each model's class has its own ways to refuse a value.
        raise InvalidInput(f"transformers cannot build it: {str(error)[:400]}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _instance(transformers: Any, config: Any, assumptions: list[str]) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind(config)
    if config.is_encoder_decoder:
        auto, known = "AutoModelForSeq2SeqLM", transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    else:
        auto, known = "AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    factory = getattr(transformers, auto if type(config) in known else "AutoModel")
    model = factory.from_config(config, trust_remote_code=False)
    assumptions.append(
        f"the class is {type(model).__name__}, since the config's architectures name none of "
        "Transformers"
    )
    return model


def _sizes_of(module: Any) -> Model:
    from shardwise._model.stage3.units import ROOT, Units

    units = Units(module, None).all
    own = [sum(p.numel() for p in unit.parameters) for unit in units]
    if not any(own):
        raise InvalidInput("it has no weights")
    # A block inside another is gathered while that one is.
    gathered = [0] * len(units)
    for number, unit in enumerate(units):
        if unit.parent is not None:
            gathered[number] = gathered[unit.parent] + own[number]
    return Model(
        name=type(module).__name__,
        parameters=sum(own),
        root=own[ROOT],
        largest_block=max(gathered),
        last_block=gathered[-1],
        largest_tensor=max(p.numel() for unit in units for p in unit.parameters),
    )
