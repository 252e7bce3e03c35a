"""The Hugging Face language models whose training steps are timed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Model:
    title: str
    architecture: str
    config: Mapping[str, int]
    timed_steps: int
    """A short step needs more samples for a steady median."""

    def load(self) -> Any:
        """Import the model's class, whose code does not count as training memory."""
        import transformers

        transformers.logging.set_verbosity_error()
        return getattr(transformers, self.architecture)

    def build(self) -> Any:
        kind = self.load()
        return kind(kind.config_class(use_cache=False, **self.config))


def _llama(blocks: int, width: int, intermediate: int, heads: int, words: int) -> dict[str, int]:
    return {
        "num_hidden_layers": blocks,
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "vocab_size": words,
    }


MODELS = {
    "gpt2": Model("GPT-2 small", "GPT2LMHeadModel", {}, timed_steps=3),
    "llama": Model(
        "Llama of 16 blocks of width 512",
        "LlamaForCausalLM",
        _llama(blocks=16, width=512, intermediate=1376, heads=8, words=32_000),
        timed_steps=5,
    ),
    # Its arithmetic and its messages are so small that only the cost of each call is left.
    "overhead": Model(
        "Llama of 32 blocks of width 16",
        "LlamaForCausalLM",
        _llama(blocks=32, width=16, intermediate=48, heads=2, words=256),
        timed_steps=30,
    ),
}
