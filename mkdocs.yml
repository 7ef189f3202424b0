site_name: gemd-plugin
site_description: Few-shot image classification in PyTorch
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options: {warnings: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Guides:
      - learn2learn.md
      - start.md
      - meta-dataset.md
      - classifier.md
      - export.md
      - training.md
      - data.md
      - records.md
      - backbones.md
      - explain.md
      - writing-a-head.md
  - Methods and figures:
      - results.md
      - speed.md
      - memory.md
      - methods.md
      - gemd-t.md
  - Reference:
      - reference.md
      - commands.md
      - heads.md
      - api.md
      - report.md
  - contributing.md
