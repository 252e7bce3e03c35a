"""shardwise beside its peers: ``python -m benchmarks [names...]`` from the repository's root.

A benchmark is a module listed in ``__main__.BENCHMARKS``. It has ``run(args)``, which yields a
``report.Comparison`` for each table, and may have ``add_arguments(parser)``.
"""
