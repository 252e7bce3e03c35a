"""The three batch sizes, any two of which fix the third."""

from dataclasses import dataclass

from shardwise._base.errors import InvalidInput

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Batch:
    micro: int
    accumulation: int
    ranks: int

    @property
    def total(self) -> int:
        return self.micro * self.accumulation * self.ranks

    @staticmethod
    def solve(
        total: int | None, micro: int | None, accumulation: int | None, ranks: int
    ) -> "Batch":
        if total is None:
            if micro is None:
                raise InvalidInput(f"it needs {BATCH_KEYS[0]} or {BATCH_KEYS[1]}")
            return Batch(micro, accumulation or 1, ranks)
        if micro is None:
            batch = Batch(total // ((accumulation or 1) * ranks), accumulation or 1, ranks)
        else:
            batch = Batch(micro, accumulation or total // (micro * ranks), ranks)
        if batch.total != total:
            given = zip(BATCH_KEYS[1:], (micro, accumulation), strict=True)
            factors = [f"{name} ({value})" for name, value in given if value]
            relation = "equal" if len(factors) == 2 else "be a multiple of"
            raise InvalidInput(
                f"{BATCH_KEYS[0]} is {total}, but must {relation} "
                + " times ".join([*factors, f"the number of data-parallel ranks ({ranks})"])
            )
        return batch
