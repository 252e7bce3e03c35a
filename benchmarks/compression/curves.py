"""Validation loss of the demo's model on 2 workers, over 3 seeds.

Draws docs/results/compression.svg.
"""

from statistics import mean

from benchmarks.charts import new_figure, save_figure
from benchmarks.compression.training import CONTENDERS, Curve, train
from shardwise._distributed.launch import run_on_ranks

_SEEDS = range(3)
_FAMILIES = [("AdamW", "1-bit Adam", "0/1 Adam"), ("LAMB", "1-bit LAMB")]
_TARGET = 0.02

Curves = dict[str, list[Curve]]


def run() -> None:
    curves = run_on_ranks(_train_all, 2)[0]
    for plain, *compressed in _FAMILIES:
        expected = mean(curve.losses[-1] for curve in curves[plain])
        for name in (plain, *compressed):
            finals = [curve.losses[-1] for curve in curves[name]]
            line = f"{name:12}{' '.join(f'{loss:.3f}' for loss in finals)}, mean {mean(finals):.3f}"
            if name != plain:
                excess = mean(finals) / expected - 1
                line += f", {excess:+.1%} on {plain}: {'met' if excess <= _TARGET else 'missed'}"
            print(line)
    _draw(curves)


def _train_all() -> Curves:
    return {name: [train(recipe, seed=s) for s in _SEEDS] for name, recipe in CONTENDERS.items()}


def _draw(curves: Curves) -> None:
    figure = new_figure(9, 3.4)
    panels = figure.subplots(1, len(_FAMILIES), sharey=True)
    for panel, names in zip(panels, _FAMILIES, strict=True):
        for name in names:
            steps = curves[name][0].steps
            by_step = list(zip(*(curve.losses for curve in curves[name]), strict=True))
            panel.plot(steps, list(map(mean, by_step)), label=name)
            panel.fill_between(steps, list(map(min, by_step)), list(map(max, by_step)), alpha=0.2)
        panel.set_xlabel("step")
        panel.legend()
    panels[0].set_ylabel("validation loss, nats per byte")
    save_figure(figure, "compression")
