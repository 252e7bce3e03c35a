"""`shardwise explain --memory`: the settings that fit, beside hand sums and real runs."""

import json
import re
from dataclasses import asdict

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise import cli
from shardwise._sizing.job import OPTIMIZERS
from support.models import randn

GB = 10**9
SEVEN_B = "--params 7e9 --root-params 5e8 --block-params 2e8"


@pytest.fixture
def ask(capsys):
    def ask(flags, *paths, status=0):
        assert cli.main(["explain", *map(str, paths), *flags.split()]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return ask


def keywords_in(answer):
    return [entry["keywords"] for entry in answer["fits"]]


def entry_of(answer, **keywords):
    [entry] = (entry for entry in answer["fits"] if entry["keywords"] == keywords)
    return entry


def test_the_figures_of_7_billion_parameters_on_8_gpus(ask):
    answer = ask(f"{SEVEN_B} --memory 80GB --json")
    two, three = (entry for entry in answer["fits"] if not entry["changes_maths"])
    assert (two["keywords"], three["keywords"]) == ({"stage": 2}, {"stage": 3})
    sharded = {"state": 10.5 * GB, "gradients": 3.5 * GB}
    # Two buckets are under way, each with 7/8 of itself going out and as much coming in.
    # A third has weights.
    bucket = 2 * 7e9 / 32
    expected = {"weights": 14 * GB, "unsent_gradients": 0.6 * GB + bucket, "buffers": 4.5 * bucket}
    assert two["device"] == pytest.approx(sharded | expected, rel=1e-4)
    assert two["free_bytes"] == 80 * GB - sum(two["device"].values())
    assert two["traffic"] == pytest.approx({"per_rank": 28 * GB * 7 / 8, "between_nodes": 0}, 1e-4)
    expected = {"weights": 1.75 * GB, "gathered_weights": GB, "unsent_gradients": GB}
    assert three["device"] == pytest.approx(sharded | expected | {"buffers": 5.5 * bucket}, 1e-4)
    assert three["traffic"]["per_rank"] == pytest.approx(41 * GB * 7 / 8, rel=1e-4)


def test_offload_puts_each_part_where_the_manual_says(ask):
    answer = ask("--params 1e9 --ranks 1 --memory 80GB --all --json")

    def bytes_per_parameter(**keywords):
        entry, kept = entry_of(answer, **keywords), ("weights", "state", "gradients")
        places = (entry[place] for place in ("device", "host", "disk"))
        return [round(sum(place.get(name, 0) for name in kept) / GB) for place in places]

    disk = {"offload": "disk", "offload_dir": "."}
    assert bytes_per_parameter(stage=2) == [18, 0, 0]
    assert bytes_per_parameter(stage=2, offload="cpu") == [2, 16, 0]
    assert bytes_per_parameter(stage=2, **disk) == [2, 4, 12]
    assert bytes_per_parameter(stage=3, **disk) == [0, 4, 14]
    assert bytes_per_parameter(stage=3, offload_weights="cpu", **disk) == [0, 6, 12]


def test_a_custom_optimizer_has_six_of_its_largest_tensors_in_memory(ask):
    answer = ask("--params 1e9 --ranks 1 --memory 80GB --state-bytes 4 --all --json")
    entry = entry_of(answer, stage=2, offload="disk", offload_dir=".")
    assert entry["disk"] == pytest.approx({"state": 8 * GB})
    assert entry["host"]["disk_buffers"] == 6 * 4 * answer["model"]["largest_tensor"]
    assert entry["host"]["owners_gradients"] == 4 * GB


def test_fewer_bits_are_offered_only_where_they_make_room(ask):
    answer = ask(f"{SEVEN_B} --ranks 1 --memory 80GB --json")
    # That leaves 5 bytes for each parameter's master and moments.
    assert [(entry["keywords"], entry["changes_maths"]) for entry in answer["fits"]] == [
        ({"stage": 2, "offload": "cpu"}, []),
        ({"stage": 2, "master_bits": 24, "state_bits": 16}, ["master_bits", "state_bits"]),
    ]
    answer = ask(f"{SEVEN_B} --ranks 1 --memory 80GB --all --json")
    smallest = entry_of(answer, stage=2, master_bits=16, state_bits=8)
    assert smallest["device"]["state"] == pytest.approx(2 * (1 + 1 / 32) * 7e9)


@pytest.mark.parametrize(
    ("flags", "offered"),
    [
        ("--hosts 1 --ranks 1", {"master_bits", "state_bits"}),
        ("--dtype fp16", {"state_bits", "exchange_bits"}),
        ("--optimizer ZeroOneAdam", {"exchange_bits"}),
        ("--state-bytes 4", {"exchange_bits"}),
    ],
)
def test_only_the_bits_that_shard_would_take_are_offered(flags, offered, ask):
    answer = ask(f"--params 1e9 --memory 80GB --hosts 2 {flags} --all --json")
    assert {name for entry in answer["fits"] for name in entry["changes_maths"]} == offered


def test_the_sums_of_no_sync_stay_on_the_device(ask):
    flags = f"{SEVEN_B} --memory 80GB --micro-batches 4"
    answer = ask(f"{flags} --all --json")
    assert next(e["keywords"] for e in answer["fits"] if not e["changes_maths"]) == {"stage": 1}
    entry = entry_of(answer, stage=1, offload="cpu")
    assert entry["needs_no_sync"]
    assert entry["device"]["no_sync_gradients"] == pytest.approx(28 * GB)
    assert "opt.no_sync()" in ask(flags)


def test_traffic_between_nodes_decides_the_order(ask):
    answer = ask(f"{SEVEN_B} --memory 80GB --hosts 2 --micro-batches 8 --all --json")
    sent = [entry["traffic"]["between_nodes"] for entry in answer["fits"]]
    assert sent == sorted(sent)
    # One of two nodes sends half of its fp32 sums, and then its half of the total.
    hybrid = entry_of(answer, stage=3, shard_group_size=8)["traffic"]
    assert hybrid["between_nodes"] == pytest.approx(28 * GB, rel=1e-4)
    everywhere = entry_of(answer, stage=2)["traffic"]
    assert everywhere["between_nodes"] == pytest.approx((8 * 28 + 14) * GB * 15 / 16, rel=1e-4)


def test_a_setting_fits_up_to_the_last_byte_of_device_and_host(ask):
    flags = f"{SEVEN_B} --all --json"
    entry = entry_of(ask(f"{flags} --memory 80GB"), stage=2, offload="cpu")
    device, host = entry["device_bytes"], 8 * entry["host_bytes"]
    for less_device, less_host in ((0, 0), (1, 0), (0, 1)):
        limits = (
            f"--memory {(device - less_device) / 1e3}kB --cpu-memory {(host - less_host) / 1e3}kB"
        )
        fits = entry["keywords"] in keywords_in(ask(f"{flags} {limits}"))
        assert fits == (less_device == less_host == 0)


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("--memory 24GB --cpu-memory 64GB", {"--memory", "--cpu-memory", "--hosts"}),
        ("--memory 1GB --cpu-memory 1GB", {"--memory", "--cpu-memory"}),
        ("--memory 20GB --dtype fp32", {"--memory", "--dtype"}),
    ],
)
def test_if_nothing_fits_it_says_what_would(flags, changed, ask):
    flags = f"--params 70B --ranks 1 {flags}"
    text = ask(flags)
    assert "Nothing fits." in text
    remedies = re.findall(r"with (--.*?): (stage=\d)", text)
    assert {word for more, _ in remedies for word in more.split()} >= changed
    exact = ask(f"{flags} --json")["would_fit"]
    for (more, _), remedy in zip(remedies, exact, strict=True):
        assert remedy["keywords"] in keywords_in(ask(f"{flags} {more} --all --json"))


def test_the_printed_keywords_are_those_of_shard(ask):
    flags = f"{SEVEN_B} --memory 80GB --hosts 2 --all"
    text = ask(flags)
    rows = re.findall(r"^ *\d.*?(\*?) +(stage=.*)$", text, re.MULTILINE)
    entries = ask(f"{flags} --json")["fits"]
    assert [eval(f"dict({row})") for _, row in rows] == [entry["keywords"] for entry in entries]
    assert {name for entry in entries for name in entry["keywords"]} <= set(sw.shard.__kwdefaults__)
    assert [bool(mark) for mark, _ in rows] == [bool(entry["changes_maths"]) for entry in entries]
    assert "left out    activations" in text
    assert "_bits" not in text.partition("sw.shard(")[2].partition(")")[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_is_a_class_with_state(name, ask):
    assert name in map(str.lower, sw.optim.__all__)
    answer = ask(f"--params 1e6 --ranks 1 --memory 1GB --dtype fp32 --optimizer {name} --json")
    assert answer["fits"][0]["device"]["state"] >= 4e6


WIDTH, BLOCKS = 256, 4
LAYER = WIDTH * WIDTH
SMALL = f"--params {(BLOCKS + 2) * LAYER} --root-params {3 * LAYER} --block-params {LAYER}"


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH, bias=False)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(BLOCKS))
        self.last = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x).tanh()
        return self.last(x).float().square().mean()


def measure(ctx, entries, optimizer, dtype, micro_batches, reduce, folder):
    found = []
    for entry in entries:
        keywords = entry["keywords"] | {"param_dtype": dtype, "reduce": reduce}
        if "offload_dir" in keywords:
            keywords["offload_dir"] = folder
        torch.manual_seed(0)
        model, gathered = Stack(), [0]
        if optimizer == "OneBitAdam":
            plain = sw.optim.OneBitAdam(model.parameters(), freeze_step=2, betas=(0.9, 0.5))
            keywords.setdefault("shard_group_size", 2)  # That is one of the two nodes.
        else:
            plain = getattr(torch.optim, optimizer)(model.parameters())
        if optimizer == "Adamax":
            # As in a large model, every rank then holds sums for every owner.
            keywords |= {"bucket_size": LAYER, "needs": "tensor"}
        opt = ctx.shard(model, plain, **keywords)
        if keywords["stage"] == 3:
            with torch._C.DisableTorchFunction():
                storages = [parameter.untyped_storage() for parameter in model.parameters()]
            for block in model.blocks:
                block.register_forward_pre_hook(
                    lambda *_, seen=gathered, all=storages: seen.append(sum(map(len, all)))
                )
        sent = []
        for step in range(3 if optimizer == "OneBitAdam" else 2):
            with opt.no_sync():
                for _ in range(micro_batches - 1):
                    model(randn((2, WIDTH), step)).backward()
            model(randn((2, WIDTH), step)).backward()
            memory = asdict(opt.memory)
            opt.step()
            opt.zero_grad()
            sent.append(opt.last_step.bytes_sent)
        memory |= {"state": opt.memory.state, "buffers": opt.memory.buffers}
        found.append(memory | {"gathered": max(gathered), "exact": sent[1], "last": sent[-1]})
        opt.close()
    return found


def covering(entries):
    """Returns few entries that still have every keyword's every value."""
    seen, chosen = set(), []
    for entry in sorted(entries, key=lambda entry: -len(entry["keywords"])):
        keywords = {"exchange_bits": 32, "shard_group_size": None} | entry["keywords"]
        if new := set(keywords.items()) - seen:
            seen |= new
            chosen.append(entry)
    return chosen


def predicted(entry):
    def total(*names):
        return sum(entry[place].get(name, 0) for place in ("device", "disk") for name in names)

    return {
        "weights": total("weights"),
        "state": total("state", "exchange_errors"),
        "gradients": total("gradients", "no_sync_gradients"),
        "gathered": total("gathered_weights"),
        "exact": entry["traffic"]["per_rank"],
        "last": (entry["compressed_traffic"] or entry["traffic"])["per_rank"],
    }


@pytest.mark.parametrize(
    ("optimizer", "dtype", "hosts", "micro_batches"),
    [
        ("AdamW", "bf16", 1, 1),
        ("AdamW", "bf16", 2, 2),
        ("Adamax", "fp32", 1, 2),
        ("OneBitAdam", "bf16", 2, 1),
    ],
)
def test_the_figures_are_those_of_real_runs(
    optimizer, dtype, hosts, micro_batches, ask, request, tmp_path
):
    size, pool = (3, "ranks") if hosts == 1 else (4, "four_ranks")
    kind = "--state-bytes 8" if optimizer == "Adamax" else f"--optimizer {optimizer}"
    flags = f"{SMALL} {kind} --dtype {dtype} --micro-batches {micro_batches} --device cpu"
    entries = ask(f"{flags} --ranks {size} --hosts {hosts} --memory 1GB --all --json")["fits"]
    entries = covering(entries)
    assert {2, 3} <= {entry["keywords"]["stage"] for entry in entries}
    # The ranks share a host, so they are told the reduction that two nodes would choose.
    arguments = optimizer, {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype], micro_batches
    reduce = "ordered" if hosts == 1 else "native"
    by_rank = request.getfixturevalue(pool).run(
        size, measure, entries, *arguments, reduce, tmp_path
    )
    for entry, *runs in zip(entries, *by_rank, strict=True):
        mean = {name: sum(run[name] for run in runs) / size for name in runs[0]}
        for name, figure in predicted(entry).items():
            tolerance = 0.03 if name in ("exact", "last") else 0.01
            assert figure == pytest.approx(mean[name], rel=tolerance), (name, entry["keywords"])
        buffers = entry["device"]["buffers"] + entry["device"].get("weight_buffers", 0)
        assert max(run["buffers"] for run in runs) <= buffers, entry["keywords"]


LLAMA_2_7B = {
    "_name_or_path": "C:\\Users\\Zoë\\llama",
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
}


@pytest.fixture
def saved(tmp_path):
    def saved(document, name="config.json", encoding="utf-8"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        text = document if isinstance(document, str) else json.dumps(document, ensure_ascii=False)
        path.write_text(text, encoding=encoding)
        return path

    return saved


def test_a_config_gives_the_published_size(ask, saved):
    answer = ask("--memory 80GB --json", saved(LLAMA_2_7B))
    block = 4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096
    assert answer["model"] == {
        "name": "LlamaForCausalLM",
        "parameters": 6_738_415_616,
        "root": 2 * 32000 * 4096 + 4096,
        "largest_block": block,
        "last_block": block,
        "largest_tensor": 32000 * 4096,
    }
    assert answer["dtype"] == "fp16"


def test_tied_weights_count_once_and_a_guessed_class_is_named(ask, saved):
    answer = ask("--memory 80GB --json", saved({"model_type": "gpt2"}))
    assert (answer["model"]["parameters"], answer["dtype"]) == (124_439_808, "bf16")
    assert "the class is GPT2LMHeadModel" in answer["assumptions"][0]


def test_a_model_is_found_however_it_was_saved(ask, saved, tmp_path):
    small = LLAMA_2_7B | {"num_hidden_layers": 1}
    expected = ask("--memory 80GB", saved(small))
    saved("abc\n", "cache/refs/main")
    saved(small, "cache/snapshots/abc/config.json")
    for path in (
        tmp_path,
        tmp_path / "cache",
        saved(small, "notepad.json", "utf-8-sig"),
        saved(small, "powershell.json", "utf-16"),
        saved(small | {"_attn_implementation": "flash_attention_2"}, "flash.json"),
    ):
        assert ask("--memory 80GB", path) == expected


@pytest.mark.parametrize(
    ("document", "name", "cause"),
    [
        ("{", "config.json", "is not JSON in UTF-8"),
        ({"train_batch_size": 8}, "config.json", "for a DeepSpeed config, leave out --memory"),
        ({"model_type": "mine", "auto_map": {}}, "config.json", "own code is not run"),
        (LLAMA_2_7B | {"hidden_size": "wide"}, "config.json", "hidden_size"),
        (LLAMA_2_7B | {"num_hidden_layers": 10**9}, "config.json", "1,000,000,000 layers"),
        ({"peft_type": "LORA"}, "adapter_config.json", "name the base model"),
        (LLAMA_2_7B, "checkpoint-5/config.json", "checkpoint-5"),
    ],
    ids=range(7),
)
def test_a_folder_that_is_no_model_is_refused(document, name, cause, ask, saved, tmp_path):
    saved(document, name)
    assert cause in ask("--memory 80GB", tmp_path, status=1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give each device's --memory"),
        ("--params 7B", "give each device's --memory"),
        ("--memory 80GB", "or give its --params"),
        ("org/model --memory 80GB", "hf download"),
        ("config.json", "is a model; to see what fits"),
        ("config.json --dtype bf16", "--dtype is not for a DeepSpeed config"),
        ("config.json --memory 80GB --params 7B", "--params cannot be given too"),
        ("--params 7B --memory 80GB --ranks 8 --hosts 3", "evenly over 3 nodes"),
        ("--params 7B --memory 80GB --block-params 8B", "cannot be above --params"),
        ("--params 7B --memory 80GB --device cpu --cpu-memory 1TB", "each rank's share"),
    ],
)
def test_arguments_that_do_not_go_together_are_named(flags, cause, ask, saved, monkeypatch):
    monkeypatch.chdir(saved(LLAMA_2_7B).parent)
    assert cause in ask(flags, status=1)


def test_a_size_needs_its_unit(ask, capsys):
    for text, count in {"80GB": 80 * GB, "80g": 80 * GB, "1.5GiB": 3 << 29}.items():
        assert ask(f"--params 1e6 --memory {text} --json")["memory"] == count
    for text in ("80", "80,5GB", "0GB", "1.2.3GB"):
        with pytest.raises(SystemExit):
            ask(f"--params 1e6 --memory {text}")
        assert "such as 80GB" in capsys.readouterr().err
