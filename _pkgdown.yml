destination: site

template:
  bootstrap: 5

reference:
  - title: Models and data
    contents: [torchhooks-package, load_model, set_seed, run_model, find_layers, to_array, tensor-arithmetic]
  - title: Inputs
    contents: [as_images, model_input]
  - title: Hooks
    contents: [hook_outputs, Hook, activations, axes, with_hooks]
  - title: Inside a layer
    contents: [find_ops, attention_maps]
  - title: Language models
    contents: [surprisal, logit_lens, patch_sweep, versus, generate_text]
  - title: Sizes and costs
    contents: [layer_info, model_graph, model_sizes, count_params]
  - title: Data sets
    contents: [extract_activations, Recorder, read_activations]
  - title: Training
    contents: [hook_stats, Runner, register_hook, HookCallback]
  - title: Explain a prediction
    contents: [attribution, grad_cam]
  - title: Compare and probe layers
    contents: [compare_layers, rdm, probe_layers, top_rows]
  - title: Gradients and edits
    contents: [layer_gradients, per_sample_grads, hook_edit]
  - title: State
    contents: [freeze, named_parameters, device, Snapshot, snapshot_save]
  - title: Plots and reports
    contents: [autoplot, model_report]

articles:
  - title: Jobs
    navbar: ~
    contents: [torchhooks, inputs, features, comparing, training, gradients, attention, surprisal, circuits, fastai]
