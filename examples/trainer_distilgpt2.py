"""Fine-tune DistilGPT2 on Python's reference with Hugging Face's Trainer, sharded.

pip install '.[trainer]'
torchrun --standalone --nproc-per-node 2 examples/trainer_distilgpt2.py out
python examples/trainer_distilgpt2.py out --resume out/checkpoint-10
"""

import argparse
import os
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers

import shardwise.trainer

MODEL = "distilbert/distilgpt2"
CONTEXT = 32
BATCH_SIZE = 4  # over all ranks


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune DistilGPT2 with the Trainer.")
    parser.add_argument("output", help="a folder for checkpoints and the tuned model")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stage", type=int, default=2, choices=range(4))
    parser.add_argument("--resume", metavar="CHECKPOINT")
    parser.add_argument("--stock", action="store_true", help="use the stock Trainer, with DDP")
    args = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if BATCH_SIZE % ranks:
        parser.error(f"the number of ranks must divide {BATCH_SIZE}")

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
    # Without dropout, runs on different numbers of ranks can be compared.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    arguments = transformers.TrainingArguments(
        args.output,
        per_device_train_batch_size=BATCH_SIZE // ranks,
        max_steps=args.steps,
        learning_rate=1e-4,
        warmup_steps=2,
        weight_decay=0.01,
        logging_steps=1,
        save_steps=max(1, args.steps // 2),
        use_cpu=not torch.cuda.is_available(),
    )

    sharded = partial(shardwise.trainer.Trainer, sharding={"stage": args.stage})
    trainer = (transformers.Trainer if args.stock else sharded)(
        model, arguments, train_dataset=samples[8:], eval_dataset=samples[:8]
    )
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.evaluate()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
