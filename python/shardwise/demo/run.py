"""The demo from start to end."""

from functools import partial

from rich.console import Console

from shardwise._distributed.launch import run_on_ranks
from shardwise.demo.reference import distance_from_one_process
from shardwise.demo.report import print_introduction, print_results
from shardwise.demo.settings import Settings
from shardwise.demo.task import Task
from shardwise.demo.text import Corpus
from shardwise.demo.training import train


def run_demo(settings: Settings, corpus: Corpus) -> None:
    task = Task(settings, corpus)
    console = Console()
    print_introduction(console, task)
    try:
        outcomes = run_on_ranks(partial(train, task), settings.ranks)
    finally:
        Console(stderr=True).show_cursor()  # rank 0 cannot, if it was stopped in mid-bar
    print_results(console, outcomes, distance_from_one_process(task, outcomes[0].opening))
