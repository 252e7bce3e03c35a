"""A script that knows nothing of shardwise. Its one argument is a JSON object of choices."""

import json
import os
import sys
from functools import partial

import accelerate
import peft
import torch
import transformers

SAMPLES_PER_STEP = 12


def told_apart(batch):
    """Random completions would depend on the rank count, so a pair's prompts differ instead."""
    return {"prompt": [f"{prompt} {3 + n % 2}" for n, prompt in enumerate(batch["prompt"])]}


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def trl_trainer(kind, source, rows, **options):
    import datasets
    import trl

    if kind == "sft":
        arguments, trainer = trl.SFTConfig(**options), trl.SFTTrainer
        samples = [{"input_ids": row} for row in rows]
    elif kind == "grpo":
        generation = {"num_generations": 2, "max_completion_length": 4, "top_k": 1}
        arguments = trl.GRPOConfig(**generation, **options)
        trainer = partial(trl.GRPOTrainer, reward_funcs=reward)
        samples = [{"prompt": " ".join(map(str, row[:3]))} for row in rows]
    else:
        arguments, trainer = trl.DPOConfig(**options), trl.DPOTrainer
        parts = {"prompt": slice(0, 2), "chosen": slice(2, 5), "rejected": slice(5, 8)}
        samples = [
            {name: "".join(f" {word}" for word in row[part]) for name, part in parts.items()}
            for row in rows
        ]
    dataset = datasets.Dataset.from_list(samples)
    return trainer(
        transformers.AutoModelForCausalLM.from_pretrained(source),
        args=arguments,
        train_dataset=dataset.with_transform(told_apart) if kind == "grpo" else dataset,
        processing_class=transformers.AutoTokenizer.from_pretrained(source),
    )


def accelerate_loop(source, rows, folder, config, resume, batch_size):
    options = {"cpu": True}
    if "RANK" in os.environ:
        options = {"kwargs_handlers": [accelerate.InitProcessGroupKwargs(backend="gloo")]}
    if config:
        options["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(config, gradient_clipping=0.5)
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    loader = torch.utils.data.DataLoader(torch.tensor(rows), batch_size)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if resume:
        accelerator.load_state(resume)
        loader = accelerator.skip_first_batches(loader, 4)
    for number, batch in enumerate(loader, 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch, labels=batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        if number == 4 and not resume:
            accelerator.save_state(f"{folder}/checkpoint-2")
    accelerator.save_model(model, folder)


def train(kind, source, folder, config=None, resume=None):
    batch_size = SAMPLES_PER_STEP // 2 // int(os.environ.get("WORLD_SIZE", 1))
    options = {
        "deepspeed": config,
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "save_steps": 2,
        "disable_tqdm": True,
    }
    rows = torch.randint(37, (48, 8), generator=torch.Generator().manual_seed(0)).tolist()
    if kind == "loop":
        accelerate_loop(source, rows, folder, config, resume, batch_size)
        return
    if kind in ("sft", "dpo", "grpo"):
        trainer = trl_trainer(kind, source, rows, output_dir=folder, **options)
    else:
        # The arguments come first, since they tell `from_pretrained` of stage 3.
        arguments = transformers.TrainingArguments(folder, **options)
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        if kind == "lora":
            torch.manual_seed(0)
            model = peft.get_peft_model(model, peft.LoraConfig(r=2))
        samples = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train(resume)
    trainer.save_model()


if __name__ == "__main__":
    train(**json.loads(sys.argv[-1]))
