"""Each row's gradient of its own loss."""
