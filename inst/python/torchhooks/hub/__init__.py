"""Loading models, and their preprocessing. Only this package imports timm and transformers."""
