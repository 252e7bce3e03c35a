"""Fine-tune DistilGPT2, stop it at any time, and go on with another number of ranks.

    pip install transformers
    torchrun --standalone --nproc-per-node 2 examples/resume_distilgpt2.py run   # then Ctrl-C
    torchrun --standalone --nproc-per-node 3 examples/resume_distilgpt2.py run

However it was stopped and resumed, the run ends by printing the same hash of its weights.
"""

import argparse
import hashlib
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw

MODEL = "distilbert/distilgpt2"
CONTEXT = 64
MICRO_BATCHES = 6  # per step, over all ranks


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune DistilGPT2 on Python's reference.")
    parser.add_argument("checkpoint", type=Path, help="a folder to save in, and to resume from")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--save-every", type=int, default=4)
    args = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    torch.set_num_threads(1)  # PyTorch's kernels may round differently on another count.

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
    sequences = tokens.unfold(0, CONTEXT, CONTEXT)
    training, validation = sequences[:-8], sequences[-8:]

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    opt = sw.shard(model, torch.optim.AdamW(model.parameters(), lr=1e-4), stage=2, clip_norm=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, args.steps)
    if (args.checkpoint / "manifest.json").exists():
        schedule.load_state_dict(opt.load(args.checkpoint))

    def report(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    def validate() -> None:
        with torch.no_grad():
            loss = model.eval()(validation, labels=validation).loss
        report(f"step {schedule.last_epoch}: validation loss {loss.item():.4f}")

    validate()
    model.train()
    for step in range(schedule.last_epoch, args.steps):
        # A micro-batch's text and dropout follow from its number, whichever rank runs it.
        mine = range(step * MICRO_BATCHES + rank, (step + 1) * MICRO_BATCHES, ranks)
        for number in mine:
            torch.manual_seed(number)
            batch = training[torch.randint(len(training), (1,))]
            model(batch, labels=batch).loss.backward()
        opt.step(micro_batches=len(mine))
        opt.zero_grad()
        schedule.step()
        if schedule.last_epoch % args.save_every == 0:
            opt.save(args.checkpoint, extra=schedule.state_dict())
            report(f"step {schedule.last_epoch}: saved")
    validate()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    report(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
