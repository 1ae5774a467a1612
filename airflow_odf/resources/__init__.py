"""Manifest models, references, selectors and YAML loading. Private to the package."""
