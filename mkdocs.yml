site_name: bitfold
theme: readthedocs
nav:
  - Start here: index.md
  - Everyday use:
      - your-model.md
      - frameworks.md
      - pytorch-and-onnx.md
      - language-models.md
      - replies.md
      - serving.md
      - lora.md
      - encoders.md
      - speech.md
      - calibration.md
      - exchange.md
  - Going further:
      - training.md
      - families.md
      - formats.md
      - sharding.md
      - gpu.md
      - audit.md
      - layers.md
      - vector-quantization.md
  - Reference:
      - api.md
      - glossary.md
      - benchmarks.md
      - architecture.md
validation:
  links:
    not_found: info  # Some lead to the repository's other files. tests/test_docs.py checks them all.
    anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warnings: false }  # One entry may describe several arguments.
            docstring_section_style: list
            heading_level: 3
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
            filters: ["!^_", "^__call__$", "!^tree_"]
            merge_init_into_class: true
