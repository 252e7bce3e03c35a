site_name: shardwise
site_description: Sharded optimizers for PyTorch, with the maths of one process
site_dir: build/site
use_directory_urls: false  # So that the site also opens from the disk.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_style: google
            docstring_options:  # TrainingArguments documents a field that it inherits from transformers.
              warn_missing_types: false
              warn_unknown_params: false
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Start:
      - start/install.md
      - start/tutorial.md
      - start/finetune.md
      - start/choosing-a-stage.md
      - start/demo.md
  - Migrate:
      - migrate/ddp.md
      - migrate/fsdp2.md
      - migrate/deepspeed.md
      - migrate/run.md
      - migrate/trainer.md
      - migrate/accelerate.md
      - migrate/lightning.md
  - Guides:
      - guides/training.md
      - guides/mixed-precision.md
      - guides/compact-state.md
      - guides/checkpoints.md
      - guides/stage-3.md
      - guides/large-models.md
      - guides/offload.md
      - guides/gpu-check.md
      - guides/multi-node.md
      - guides/speed.md
      - guides/pipelines.md
      - guides/tensor-parallel.md
      - guides/optimizers.md
      - guides/muon.md
      - guides/custom-optimizers.md
      - guides/compression.md
      - guides/troubleshooting.md
  - Reference:
      - reference/python.md
      - reference/api.md
      - reference/cpp.md
      - reference/cli.md
      - reference/deepspeed-api.md
      - reference/deepspeed-config.md
      - reference/checkpoint-format.md
      - reference/glossary.md
  - Results:
      - results/benchmarks.md
      - results/schedule.md
      - results/optimizer-sweep.md
  - Develop:
      - develop/architecture.md
      - develop/design-notes.md
      - develop/adding-a-rule.md
