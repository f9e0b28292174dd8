# `nox -s docs` builds this. The hooks add the navigation and every page that is not in docs/.
site_name: agilerl
site_dir: build/site
strict: true
exclude_docs: /hooks/
hooks: [docs/hooks/reference.py, docs/hooks/pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # or the reader's browser would fetch it from a third party
  features: [content.code.copy, navigation.top, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as GitHub's

plugins:
  - search:
      separator: '[\s\-,:=()\[\]`"/]+|\.(?!\d)' # so that `train` finds `agilerl.train`
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            allow_inspection: false # it reads the source, and imports nothing
            preload_modules: [agilerl]
            docstring_style: null
            group_by_category: false
            inherited_members: true
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
