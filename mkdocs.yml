site_name: Dunnage
site_description: Array programs on many cores, GPUs and ranks
site_dir: build/site
strict: true
# So that the pages can be opened as files, with no server.
use_directory_urls: false
hooks: [docs/site.py]
exclude_docs: |
  *.py
not_in_nav: |
  examples/*

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

plugins: [search]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorials:
      - A NumPy program on every core: first-program.md
      - A PyTorch model on a split input: first-model.md
      - Your own kernel on many ranks: tutorial.md
  - How to:
      - Port a NumPy program: porting.md
      - Write a kernel with halos: grids.md
      - Save and restart: restart.md
      - Find what is slow: profiling.md
      - Run on a cluster: clusters.md
      - Work on a mesh: meshes.md
      - Move particles: particles.md
      - Sum over pairs: pairs.md
      - Simulate gravity: nbody.md
      - Shard an array: sharded.md
      - Stream over UDP: streaming.md
  - Reference:
      - dunnage.numpy: numpy.md
      - NumPy's functions: numpy-functions.md
      - Split arrays: split.md
      - PyTorch: pytorch.md
      - JAX: jax.md
      - Ranks and halos: ranks.md
      - Routes and plans: routes.md
      - Packing: guide.md
      - Datatypes: datatypes.md
      - GPUs: gpus.md
      - The LDGM code: ldgm.md
      - Errors and interrupts: faults.md
      - File and packet formats: formats.md
      - Settings: settings.md
      - Commands: commands.md
      - API: api.md
      - Performance: performance.md
      - Changelog: changelog.md
  - Design:
      - Architecture: architecture.md
      - Contributing: contributing.md
