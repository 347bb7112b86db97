# `make docs` builds the manual into site/. docs/site/hooks.py adds the README, the navigation and the references.
site_name: CCDD
site_description: Train, sample and study diffusion language models
strict: true
use_directory_urls: false  # so that the pages also link to each other without a server
hooks: [docs/site/hooks.py]
exclude_docs: |
  site/*.py
  __pycache__/
extra_css: [site/site.css]

not_in_nav: |
  examples/
  configs/
  *.py.md
  CITATION.cff.md

validation:
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}  # it sees no arguments in a NamedTuple
            extensions: [docs/site/hooks.py]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
