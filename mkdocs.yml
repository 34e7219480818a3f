site_name: xpnet
site_description: Learning rules of feedforward networks, compiled for the CPU and the GPU
use_directory_urls: false
exclude_docs: theme/*.py
hooks: [docs/theme/mathml.py]
extra_css: [theme/style.css]
watch: [xpnet]

nav:
  - Getting started: index.md
  - Models:
      - mlp.md
      - network.md
      - units.md
      - wiener.md
      - rescorla-wagner.md
      - filters.md
  - Guides:
      - backends.md
      - from-scikit-learn.md
      - own-rule.md
      - many-models.md
      - many-machines.md
      - saving.md
      - plots.md
  - About:
      - performance.md
      - limits.md
      - architecture.md
  - API reference:
      - api/networks.md
      - api/units.md
      - api/rescorla-wagner.md
      - api/filters.md
      - api/tools.md
      - api/backends.md
      - api/plots.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            extensions: [docs/theme/doctests.py]
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
