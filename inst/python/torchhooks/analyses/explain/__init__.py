"""Why a model predicts what it does, in terms of its input."""
