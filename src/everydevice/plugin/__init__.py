"""The pytest plugin: one module for each feature."""
