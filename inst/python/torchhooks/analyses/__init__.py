"""The public analyses, in a package for each topic. None imports from another."""
