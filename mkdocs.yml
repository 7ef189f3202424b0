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
  - start.md
  - glossary.md
  - Guides:
      - learn2learn.md
      - table.md
      - writing-a-head.md
      - training.md
      - classifier.md
      - meta-dataset.md
      - data.md
      - backbones.md
  - Methods and figures:
      - methods.md
      - results.md
      - speed.md
  - Reference:
      - reference.md
      - commands.md
      - heads.md
      - api.md
      - release-notes.md
  - contributing.md
