"""The parts of `probe_layers`: its cases, folds, linear models and scores."""
