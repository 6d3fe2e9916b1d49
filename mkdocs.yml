site_name: jepa_readability
theme: readthedocs
use_directory_urls: false
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
nav:
  - index.md
  - Start: [start/tour.md, start/concepts.md, start/reading.md]
  - Guides:
      - guides/python.md
      - guides/audit.md
      - guides/monitor.md
      - guides/probe.md
      - guides/images.md
      - guides/planted.md
      - guides/extending.md
      - guides/sweeps.md
      - guides/reports.md
      - guides/graphs.md
  - Reference:
      - reference/commands.md
      - reference/keys.md
      - reference/settings.md
      - reference/python.md
      - reference/files.md
      - reference/measures.md
      - reference/folders.md
  - Reproductions: [reproductions/showers.md, reproductions/natural-images.md, reproductions/regrowth.md, reproductions/collapse.md, reproductions/classification.md]
  - Development: [development/architecture.md, development/speed.md, development/tests.md]
