# The settings of the site. build.py adds the navigation.
site_name: tmjax
docs_dir: source
site_dir: site
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - tables
  - toc: { permalink: true, toc_depth: 2 }
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            inherited_members: [__init__]
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
