"""`shardwise explain` and `shardwise doctor`."""

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise import cli
from support import engines
from support.models import randn


@pytest.fixture
def explained(tmp_path, capsys):
    def explained(config, *arguments):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(config))
        status = cli.main(["explain", str(path), *map(str, arguments)])
        out, err = capsys.readouterr()
        return (
            json.loads(out) if "--json" in arguments else " ".join((err if status else out).split())
        )

    return explained


def test_it_says_that_weights_are_on_disk_and_what_goes_along(explained):
    zero = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "scratch"}}
    text = explained({"train_batch_size": 1, "zero_optimization": zero}, "--params", "1B")
    assert "weights 3.73 GiB on disk, state 7.45 GiB in host memory" in text
    assert "offload_optimizer is off, but any state goes to host memory" in text


def test_it_says_what_adam_means_and_where_it_runs(explained):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "overlap_comm": True}
    adam = {"type": "adam", "params": {"weight_decay": 0.1}}
    config = {"train_batch_size": 12, "optimizer": adam, "zero_optimization": zero}
    text = explained(config, "--params", "6B")
    assert (
        "adam → AdamW, decoupled weight decay, CPU kernel, because offload_optimizer.device is cpu"
    ) in text
    assert "assumed 6 ranks" in text
    assert "state 7.45 GiB in host memory" in text  # 8 bytes for each of 1e9
    assert "gradient_clipping = 1.0" in text
    assert "optimizer.params.betas = [0.9, 0.999]" in text
    assert "no effect zero_optimization.overlap_comm" in text


def test_auto_values_are_left_to_the_trainer(explained):
    config = {
        "train_batch_size": "auto",
        "bf16": {"enabled": "auto"},
        "gradient_accumulation_steps": 2,
    }
    result = explained(config, "--json")
    assert result["left_to_the_trainer"] == ["train_batch_size", "bf16.enabled"]
    assert list(result["batch"].values()) == ["auto", "auto", 2]
    assert result["optimizer"] is None
    assert "bf16.enabled is left to the trainer" in explained(config)


def test_the_rank_count_follows_from_three_batch_sizes_and_must_fit_them(explained):
    config = engines.config(train_batch_size=40, gradient_accumulation_steps=2)
    assert explained(config, "--json")["ranks"] == 20
    assert "number of data-parallel ranks (3)" in explained(config, "--ranks", 3)
    assert "evenly over 3 nodes" in explained(config, "--hosts", 3)


def test_settings_that_the_rule_would_refuse_are_refused(explained):
    lamb = {"type": "Lamb", "params": {"min_coeff": 2, "max_coeff": 1}}
    assert "min_coeff is above max_coeff" in explained(engines.config(optimizer=lamb))
    rmsprop = {"type": "RMSprop", "params": {"lr": -1}}
    assert "its optimizer is refused" in explained(engines.config(optimizer=rmsprop))


@pytest.mark.parametrize("count", ["0", "1e99", "nan", "many", ""])
def test_a_bad_parameter_count_is_refused(count, explained):
    with pytest.raises(SystemExit):
        explained(engines.config(), "--params", count)


def test_it_does_not_import_torch_and_survives_an_ascii_terminal(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(engines.config()))
    command = [sys.executable, "-X", "importtime", "-m", "shardwise", "explain", path]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONIOENCODING", "ascii")
        result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "SGD -> SGD" in result.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


class Stack(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.first = nn.Linear(width, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(6))

    def forward(self, batch):
        x = self.first(randn((2, self.width), batch).to(self.first.weight.dtype))
        for block in self.blocks:
            x = block(x).tanh()
        return x.float().square().mean()


BF16 = {"bf16": {"enabled": True}}
ONE_BIT = {"freeze_step": 2, "betas": [0.9, 0.5]}
ZERO_ONE = {"var_freeze_step": 2, "betas": [0.9, 0.5]}
RUNS = [
    *(
        engines.config(stage, optimizer=engines.ADAMW, train_batch_size=batch, **dtype)
        for stage in range(4)
        for batch, dtype in ((3, {}), (3, BF16), (6, BF16))
    ),
    engines.config(1, optimizer={"type": "Lamb"}),
    engines.config(2, optimizer={"type": "CPULion"}, **BF16),
    engines.config(2, optimizer={"type": "RangerLars"}),
    engines.config(0, optimizer={"type": "OneBitAdam", "params": ONE_BIT}, **BF16),
    engines.config(0, optimizer={"type": "OneBitLamb", "params": ONE_BIT}),
    engines.config(0, optimizer={"type": "ZeroOneAdam", "params": ZERO_ONE}),
    engines.config(2, optimizer={"type": "OneBitAdam", "params": ONE_BIT}),
    *(engines.config(stage, optimizer={"type": "Muon"}, **BF16) for stage in (0, 2, 3)),
    *(engines.config(stage, optimizer={"type": "Adamax"}) for stage in (2, 3)),
]


def measure(ctx, config, width):
    torch.manual_seed(0)
    engine = engines.start(ctx, config, Stack(width))
    for group in engine.optimizer.param_groups:
        if "ns_fp32" in group:
            group["ns_fp32"] = False  # The figures are those of a GPU.
    reports = [engines.train(engine, 1).optimizer.last_step for _ in range(5)]
    figures = asdict(engine.optimizer.memory) | {"exact": reports[1].bytes_sent}
    return figures | {
        "compressed": reports[4].bytes_sent if reports[4].phase == "compressed" else 0
    }


def described(config):
    precision = "bf16" if "bf16" in config else "fp32"
    stage, batch = config["zero_optimization"]["stage"], config["train_batch_size"]
    return f"{config['optimizer']['type']}-stage{stage}-{precision}-batch{batch}"


@pytest.mark.parametrize("config", RUNS, ids=described)
def test_the_figures_are_within_5_percent_of_a_run(config, ranks, explained):
    # The figures leave out each tensor's few scalars, which count beside one bit per element.
    width = 449 if "One" in config["optimizer"]["type"] else 191
    layer = width * (width + 1)
    sizes = "--params", 7 * layer, "--root-params", 2 * layer
    result = explained(config, "--json", "--ranks", 3, *sizes)
    expected = result["bytes_per_rank"] | {
        "exact": result["bytes_sent_per_step"],
        "compressed": result["bytes_sent_per_compressed_step"] or 0,
    }
    measured = ranks.run(3, measure, config, width)
    means = {name: sum(rank[name] for rank in measured) / 3 for name in expected}
    print({name: f"{expected[name] / mean - 1:+.1%}" for name, mean in means.items() if mean})
    assert expected == pytest.approx(means, rel=0.05)


def test_doctor_reports_what_a_run_then_uses(capsys):

    assert cli.main(["doctor", "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)
    model = nn.Linear(2, 2)
    optimizer = sw.shard(model, torch.optim.SGD(model.parameters()), verbose=False)
    target, trial = findings["cpu"].split(" kernels; ")
    assert f"CPU, {target}," in optimizer.describe()
    assert trial == "a trial step is right"
    assert "Gloo yes" in findings["transports"]
    assert {"threads", "cuda"} < findings.keys()
    optimizer.close()


def test_it_says_when_clipping_is_only_the_default(explained):
    note = "clipped to 1, the default. Before DeepSpeed 0.19.3 such a config did not clip"
    assert note in explained({"train_batch_size": 8})
    for given in (0, 1.0, "auto"):
        assert "0.19.3" not in explained({"train_batch_size": 8, "gradient_clipping": given})


def printed_by_initialize(ctx, config):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        engines.start(ctx, config, sharding={"verbose": True})
    return printed.getvalue()


def test_initialize_says_so_once(ranks):
    config = engines.config()
    assert "0.19.3" not in "".join(ranks.run(3, printed_by_initialize, config))
    del config["gradient_clipping"]
    assert "".join(ranks.run(3, printed_by_initialize, config)).count("0.19.3") == 1


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Lion", "Muon", "OneBitAdam", "SGD"])
def test_an_auto_decay_is_not_called_none(explained, name):
    config = {"train_batch_size": 8, "optimizer": {"type": name, "params": {}}}
    assert "no weight decay" in explained(config)
    config["optimizer"]["params"]["weight_decay"] = "auto"
    assert "weight decay left to the trainer" in explained(config)


def test_a_compile_section_is_said_to_compile_nothing(explained):
    config = {"train_batch_size": 8, "compile": {"enabled": True, "backend": "inductor"}}
    assert "no effect compile: it only tunes DeepCompile, which is off" in explained(config)
