site_name: fedlpl
site_description: What a federated-learning server learns beyond the task label
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
extra_css: [site.css]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - index.md
      - tutorial.md
      - reading.md
      - limits.md
  - Protect a system:
      - assess.md
      - choosing.md
      - defenses.md
      - proofs.md
      - audit.md
  - Describe your system:
      - own-data.md
      - inputs.md
      - own-model.md
      - training.md
      - own-flower-app.md
  - Study attacks:
      - games.md
      - bench.md
      - python.md
      - plugins.md
      - theory.md
  - Run it:
      - running.md
      - traces.md
      - data.md
  - Reference:
      - reference/commands.md
      - reference/defenses.md
      - reference/attacks.md
      - reference/python.md
      - reference/results.md
      - reference/formats.md
      - glossary.md
  - Evidence:
      - method.md
      - measurements.md
      - speed.md
      - papers.md
  - Contribute:
      - architecture.md
