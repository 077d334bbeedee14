"""What counts as a model, finding its layers, copying it, and leaving it as it was."""
