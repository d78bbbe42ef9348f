site_name: s2strain
strict: true
# So that site/ can be read from the disk.
use_directory_urls: false
theme:
  name: mkdocs
  # It would be loaded from another site.
  highlightjs: false
hooks: [scripts/manual/hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - guides/import.md
      - guides/translation.md
      - guides/summaries.md
      - guides/chat.md
      - guides/whisper.md
      - guides/scaling.md
      - guides/symptoms.md
  - Data:
      - reference/data.md
      - reference/corpus.md
      - reference/targets.md
      - reference/chat.md
      - reference/speech.md
      - reference/mixtures.md
  - Running:
      - reference/command-line.md
      - reference/keys.md
      - reference/after-training.md
      - reference/checkpoints.md
      - reference/reporting.md
      - reference/privacy.md
      - reference/devices.md
  - The trainer:
      - reference/migrating.md
      - reference/training.md
      - reference/evaluation.md
      - reference/metrics.md
      - reference/models.md
      - reference/large-models.md
      - reference/distillation.md
      - reference/api.md
  - Figures:
      - recipes.md
      - benchmarks.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
