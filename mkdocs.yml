site_name: pairkit
site_description: Exact and fast pairwise distances, neighbor search, kernels and sampling for PyTorch
site_dir: build/site
# Pages are files, so that the built site also opens from a folder. Only search needs a server.
use_directory_urls: false
watch: [src]

theme:
  name: material
  # The system's fonts: the site fetches nothing.
  font: false
  icon:
    logo: material/vector-line
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      accent: indigo
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      accent: indigo
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - navigation.sections
    - navigation.top
    - search.highlight
    - toc.follow

extra_css: [style.css]

# `mkdocs build --strict` fails on each of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search:
      # So that "knn" finds `pairkit.knn` and `pk.knn(x)`.
      separator: '[\s\-.,:=()\[\]"]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # The source is read and never imported, so the site builds without torch or a compiler.
            allow_inspection: false
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_", "!^extra_repr$", "^__call__$"]
            members_order: source
            group_by_category: false
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: true
            show_symbol_type_heading: true
            separate_signature: true
            # One line, which style.css wraps.
            line_length: 1000
            show_overloads: false
            show_source: false
            show_bases: false

nav:
  - Start:
      - Home: index.md
      - Install: install.md
      - Tutorial: tutorial.md
  - Guides:
      - Distances:
          - Distance matrices: distances.md
          - Metrics: metrics.md
          - Migrating: migrating.md
          - Conventions: interface.md
      - Search and point clouds:
          - Nearest neighbors: neighbors.md
          - Sets of different sizes: ragged.md
          - Point clouds: point-clouds.md
      - Kernels and statistics:
          - Kernels: kernels.md
          - Comparing samples: mmd.md
          - Dependence: hsic.md
          - Gaussian processes: gaussian-processes.md
          - Packed matrices: packed.md
      - Random draws:
          - Sampling: sampling.md
      - Modes and devices:
          - PyTorch modes: pytorch.md
          - GPU: gpu.md
          - Other devices: other-devices.md
          - Distributed: distributed.md
  - Integrations:
      - scikit-learn: sklearn.md
      - GPyTorch: gpytorch.md
      - DoWhy: dowhy.md
      - ONNX and TorchScript: onnx.md
  - Reference:
      - reference/distances.md
      - reference/search.md
      - reference/clouds.md
      - reference/kernels.md
      - reference/statistics.md
      - reference/gaussian-processes.md
      - reference/sampling.md
      - reference/distributed.md
      - reference/integrations.md
      - reference/settings.md
  - Details:
      - Accuracy: accuracy.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
