site_name: fedlpl
site_description: What a federated-learning server learns beyond the task label
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - reading.md
      - whole-run.md
      - people.md
      - proofs.md
      - games.md
      - limits.md
  - Guides:
      - assess.md
      - cross-silo.md
      - paper.md
      - own-data.md
      - files.md
      - text.md
      - signals.md
      - own-model.md
      - training.md
      - own-flower-app.md
      - choosing.md
      - bench.md
      - audit.md
      - running.md
  - Reference:
      - reference.md
      - python.md
      - glossary.md
      - defenses.md
      - local-dp.md
      - theory.md
      - data.md
      - models.md
      - traces.md
  - Evidence:
      - method.md
      - measurements.md
      - speed.md
      - papers.md
  - architecture.md
