# The manual as a site. scripts/build docs builds it, and `mkdocs serve` then serves it, with its search.
site_name: Towline
site_description: Moves tensors between the processes of disaggregated inference
site_dir: build/site
use_directory_urls: false # So that the pages can be opened as files.
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # They would come from another host.
  features: [navigation.footer, content.code.copy, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey }

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # As on GitHub.

hooks: [scripts/site/changelog.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [scripts/site/compiled_docstrings.py]
            filters: ["!^_"]
            members_order: source
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_labels: false
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 90

nav:
  - Home: index.md
  - Getting started:
      - getting-started/install.md
      - getting-started/demo.md
      - getting-started/first-transfer.md
      - getting-started/concepts.md
      - getting-started/choosing.md
  - Guides:
      - guides/from-nixl.md
      - guides/from-mooncake.md
      - guides/prefill-decode.md
      - guides/three-stages.md
      - guides/streams.md
      - guides/push.md
      - guides/pages.md
      - guides/weight-sync.md
      - guides/kubernetes.md
  - Integrations:
      - integrations/vllm-kv.md
      - integrations/vllm-encoder.md
      - integrations/vllm-omni.md
      - integrations/ray.md
      - integrations/store.md
      - integrations/run.md
      - integrations/nixl.md
      - integrations/mooncake.md
  - Operations:
      - operations/deployment.md
      - operations/tools.md
      - operations/monitoring.md
      - operations/tracing.md
      - operations/troubleshooting.md
      - operations/slow-paths.md
      - operations/rdma.md
      - operations/cuda.md
  - Reference:
      - reference/python.md
      - reference/errors.md
      - reference/data.md
      - reference/settings.md
      - reference/pool.md
      - reference/process.md
      - reference/guarantees.md
      - reference/limits.md
      - reference/cpp.md
  - performance.md
  - Internals:
      - internals/design.md
      - internals/transports.md
      - internals/wire-format.md
      - internals/testing.md
      - internals/benchmark.md
      - internals/packages.md
  - changelog.md
