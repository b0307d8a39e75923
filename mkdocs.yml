site_name: dist_train
site_dir: build/docs
theme: readthedocs
strict: true
use_directory_urls: false
exclude_docs: "*.py*"
hooks: [docs/build_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            members_order: source
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - index.md
  - tutorial.md
  - Train:
      [keras.md, own-loop.md, absl.md, tasks.md, data.md, losses.md, fine-tuning.md, large-models.md, padding.md,
       sweeps.md, migrating.md]
  - Run:
      [configuration.md, checkpoints.md, reruns.md, check.md, debugging.md, troubleshooting.md,
       performance.md]
  - Launch:
      [launching.md, watching.md, workers.md, targets/gpu.md, targets/ssh.md, targets/slurm.md,
       targets/kubernetes.md, targets/tpu.md, targets/managed.md, security.md]
  - Recipes:
      [recipes/digits.md, recipes/fashion_mnist.md, recipes/autoencoder.md, recipes/low_rank.md,
       recipes/microbatch.md, recipes/language_model.md, recipes/text_mixture.md, recipes/gan.md,
       recipes/contrastive.md, recipes/pretrained_classifier.md, recipes/lora.md, recipes/gpt2.md,
       recipes/instruct.md]
  - Reference: [api.md, benchmarks.md, tested.md, CHANGELOG.md]
  - Contribute: [how-it-works.md, development.md]
