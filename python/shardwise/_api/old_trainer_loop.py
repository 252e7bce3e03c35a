"""Before Transformers 5.3, the Trainer's loop prepares and clips in line, not through methods."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

HOOKS = ("set_initial_training_values", "_load_optimizer_and_scheduler", "_load_scaler")
"""The methods of that loop that are replaced here."""


@contextmanager
def as_in_newer_versions(trainer: Any, checkpoint: str | None) -> Iterator[None]:
    """In this block the loop calls `_prepare_for_training`, and its own steps then do nothing."""
    count_steps, prepare = trainer.set_initial_training_values, trainer.accelerator.prepare

    def count_and_prepare(args: Any, loader: Any, *rest: Any, **kwargs: Any) -> Any:
        counts = count_steps(args, loader, *rest, **kwargs)
        trainer._prepare_for_training(counts[-1], loader, checkpoint)
        # The loop would take the new scheduler for that of an earlier run, and drop it.
        stack.enter_context(_replaced(trainer, _created_lr_scheduler=False))
        stack.enter_context(
            _replaced(trainer, _load_optimizer_and_scheduler=_nothing, _load_scaler=_nothing)
        )
        stack.enter_context(
            _replaced(trainer.accelerator, prepare=prepare_the_rest, clip_grad_norm_=_nothing)
        )
        return counts

    def prepare_the_rest(*objects: Any, **kwargs: Any) -> Any:
        if not any(item is trainer.optimizer for item in objects):
            return prepare(*objects, **kwargs)
        ready = [trainer.model_wrapped if item is trainer.model else item for item in objects]
        return ready if len(ready) > 1 else ready[0]

    with ExitStack() as stack:
        stack.enter_context(_replaced(trainer, set_initial_training_values=count_and_prepare))
        yield


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


@contextmanager
def _replaced(owner: object, **values: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)
