"""The engine's `tput_timer`."""

import time

_WARMUP_UPDATES = 2


class ThroughputTimer:
    """Times a micro-batch from its forward pass to its `step`, without waiting for a GPU."""

    def __init__(self) -> None:
        self.epoch_count = self.micro_step_count = self.global_step_count = 0
        self.total_elapsed_time = 0.0
        self._started: float | None = None
        self._seconds_of_update = 0.0
        self._samples = 0

    def update_epoch_count(self) -> None:
        self.epoch_count += 1
        self.micro_step_count = 0

    def avg_samples_per_sec(self) -> float:
        """As in DeepSpeed, it is minus infinity until an update has been timed."""
        return self._samples / self.total_elapsed_time if self.total_elapsed_time else -float("inf")

    def begin_micro_batch(self) -> None:
        if self._started is None:
            self._started = time.perf_counter()

    def end_micro_batch(self) -> None:
        self.micro_step_count += 1
        if self._started is not None:
            self._seconds_of_update += time.perf_counter() - self._started
        self._started = None

    def end_update(self, samples: int) -> None:
        self.global_step_count += 1
        if self.global_step_count > _WARMUP_UPDATES:
            self.total_elapsed_time += self._seconds_of_update
            self._samples += samples
        self._seconds_of_update = 0.0
