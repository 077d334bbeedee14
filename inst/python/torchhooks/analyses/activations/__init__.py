"""The extraction and the recording of activations."""
