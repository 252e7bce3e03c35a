# `make hooks` installs these. They need no network: commit with the Python environment active.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi, markdown]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(h|cpp|cu|cuh)$
