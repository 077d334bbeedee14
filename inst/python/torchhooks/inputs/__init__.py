"""Arrays, images, texts and loaders, as batches with a layout."""
