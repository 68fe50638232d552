# conda env create -f environment.yml && conda activate mlx-workbench && workbench lab
name: mlx-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # The versions are bounded in pyproject.toml alone.
  - pip:
      - --editable .[dev]
