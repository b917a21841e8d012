site_name: datamodules
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  anchors: warn
  omitted_files: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            members: false
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Tasks: [classification.md, self-supervised.md, segmentation.md, detection.md, diffusion.md, vision-language.md]
  - Data: [sources.md, layouts.md, splits.md, batches.md, fused.md, extending.md]
  - Running: [training.md, trainers.md, commands.md, workers.md, cache.md, clusters.md, migrating.md]
  - Look-up: [guarantees.md, options.md, reference.md, benchmarks.md, architecture.md]
