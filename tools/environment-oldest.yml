# The oldest supported Python, torch and optional packages, for `make check-oldest`.
name: torchhooks-oldest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.10
  - pytorch-cpu=2.6
  - torchvision=0.21=cpu*
  - numpy=1.26
  - pip
  - pip:
      - fastai==2.8.0
      - transformers==4.57.0
      - timm==1.0.21
      - huggingface_hub==0.34.0
      - pillow==11.0.0
      - accelerate==1.0.0
      - peft==0.17.0
      - safetensors==0.4.3
      - soundfile==0.12.0
      - soxr==0.4.0
      - pyarrow==15.0.0
      - scikit-learn==1.6.0
      - scipy==1.11.4
      # The tests' own needs, at whichever versions fit the above.
      - torch==2.6.*
      - numpy==1.26.*
      - plum-dispatch==2.5.7  # with later ones, fastai 2.8.0 cannot export
      - pytorch-lightning
      - sentencepiece
      - tifffile
      - scikit-image
      - captum
      - grad-cam
      - ckatorch
      - rsatoolbox
      - himalaya
      - transformer_lens
      - opacus
      - torchinfo
      - torchlens
      - wonderwords  # for minicons, which the Makefile adds
      - wordsprobability
      - torch_geometric
      - psutil
      - pytest
      - pytest-xdist
      - hypothesis
