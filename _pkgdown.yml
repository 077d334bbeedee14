destination: site

template:
  bootstrap: 5
  includes:
    in_header: "<style>.figcaption { font-style: italic; margin-bottom: 1rem; }</style>"

# Both would look the package up on CRAN.
home:
  sidebar: false
news:
  cran_dates: false

reference:
  - title: Load a model and give it input
    contents:
      [torchhooks-package, load_model, as_images, as_rows, as_pandas, model_input, run_model, model_facts, set_seed]
  - title: Describe a model
    contents: [model_report, model_overview, layer_info, model_graph, find_layers, find_ops, model_sizes, count_params]
  - title: Get what its layers compute
    contents: [extract_activations, hook_outputs, activations, with_hooks, axes, pool_grid, read_activations, Recorder, Hook]
  - title: Compare and probe layers
    contents:
      [compare_layers, compare_subjects, rdm, probe_layers, fitted.torchhooks_probes, noise_ceiling, layer_differences, top_rows]
  - title: Explain a prediction
    contents: [attribution, grad_cam, check_attribution, versus, target_unit, layer_gradients, per_sample_grads]
  - title: Change what a layer does
    contents: [hook_edit, patch_sweep, edge_attribution]
  - title: Read a layer through a sparse dictionary
    contents: [fit_dictionary, hook_dictionary, read_dictionary]
  - title: Study a language model
    contents: [surprisal, as_words, as_chat, score_rows, attention_maps, logit_lens, generate_text]
  - title: Train and fine-tune
    contents: [Runner, hook_stats, freeze, Snapshot, snapshot_save, named_parameters, register_hook, HookCallback, device]
  - title: Plot and tabulate results, and work with tensors
    contents: [autoplot, as_tibble, subset-activations, to_array, tensor-arithmetic]

articles:
  - title: Start
    navbar: ~
    contents: [torchhooks, own-model]
  - title: Study representations
    contents: [features, comparing, brains]
  - title: Ask why
    contents: [gradients, edits]
  - title: Study a language model
    contents: [surprisal, attention, circuits]
  - title: Train
    contents: [training]
  - title: Come from another tool
    contents: [switching]
