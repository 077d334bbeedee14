"""The Python half of the R interface. Nothing outside this package knows of R."""
