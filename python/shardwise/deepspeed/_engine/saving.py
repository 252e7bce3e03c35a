"""The engine's methods that write and read files."""

import warnings
from typing import Any

from shardwise._base.files import as_folder
from shardwise.deepspeed._engine import checkpoints, weights
from shardwise.deepspeed._engine.checkpoints import Folder, Progress
from shardwise.deepspeed._engine.training import Training


class Saving(Training):
    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes a shardwise checkpoint to `save_dir/tag`. Every rank must call it.

        Args:
            save_dir: A folder that all ranks can see.
            tag: The checkpoint's name, the same on all ranks. By default it is `global_step<N>`.
            client_state: Anything picklable to store too. Rank 0's is stored.
            save_latest: Whether to write the tag to `save_dir/latest`.
            exclude_frozen_parameters: Whether to leave out the parameters that have been frozen
                since `initialize`. A load then leaves those as they are.

        Returns:
            `True`. A failure raises.

        Examples:
            >>> engine.save_checkpoint("checkpoints", client_state={"epoch": 3})
            True
        """
        progress = Progress(
            self.global_steps,
            self.global_samples,
            self.skipped_steps,
            None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            client_state or {},
        )
        checkpoints.save(
            self._sharded,
            save_dir,
            tag,
            progress,
            save_latest=save_latest,
            frozen=not exclude_frozen_parameters,
        )
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Restores a checkpoint, on any number of ranks and at any stage. Every rank must call it.

        Convert one that DeepSpeed wrote first, with `shardwise import`.

        Args:
            load_dir: The `save_dir` of `save_checkpoint`.
            tag: The checkpoint's name. By default it is read from `load_dir/latest`.
            load_module_strict: Whether the names of the weights must all match. With the
                optimizer's state, those of the trained ones always must.
            load_optimizer_states: Whether to restore the optimizer's state.
            load_lr_scheduler_states: Whether to restore the scheduler.
            load_module_only: Whether to restore the model and nothing else.

        Returns:
            The checkpoint's folder and its client state. If there is no tag and no `latest`, it
            warns and returns `None, None`.

        Examples:
            >>> _ = engine.save_checkpoint("checkpoints", client_state={"epoch": 3})
            >>> engine.load_checkpoint("checkpoints")
            ('checkpoints/global_step1', {'epoch': 3})
        """
        if (folder := checkpoints.find(load_dir, tag)) is None:
            return None, None
        if load_optimizer_states and not load_module_only and self.optimizer is not None:
            extra = self._sharded.load(folder, strict=load_module_strict)
        else:
            extra = weights.load_weights(
                self._sharded, self._groups, folder, strict=load_module_strict
            )
            self._adopted._discard_gradients()
        self._begin_window()
        progress = Progress.of(extra)
        if not load_module_only:
            self._resume(progress, with_scheduler=load_lr_scheduler_states)
        return str(folder), progress.client_state

    def _resume(self, progress: Progress, *, with_scheduler: bool) -> None:
        self.global_steps, self.skipped_steps = progress.global_steps, progress.skipped_steps
        self.global_samples = progress.global_samples
        self.micro_steps = progress.global_steps * self._batch.accumulation
        if not with_scheduler or self.lr_scheduler is None:
            return
        if progress.lr_scheduler is None:
            warnings.warn("the checkpoint has no scheduler, so this one starts anew", stacklevel=3)
        else:
            self.lr_scheduler.load_state_dict(progress.lr_scheduler)

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the model's `state_dict()`, whole and in its own dtypes. Every rank must call it.

        Args:
            save_dir: The folder, which rank 0 writes to.
            save_filename: The name of the file, which `torch.load` reads.
            exclude_frozen_parameters: Whether to leave out parameters that are not trained.

        Returns:
            `True`. A failure raises.

        Examples:
            >>> _ = engine.save_16bit_model("tuned")
            >>> list(torch.load("tuned/pytorch_model.bin"))
            ['weight', 'bias']
        """
        path = as_folder(save_dir) / save_filename
        weights.save_model(self.module, self._groups, path, frozen=not exclude_frozen_parameters)
        return True

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Trainers call this on every rank. Only rank 0 gets the weights."""
        state = weights.whole_state_dict(
            self.module, self._groups, frozen=not exclude_frozen_parameters
        )
        return state if self.global_rank == 0 else None
