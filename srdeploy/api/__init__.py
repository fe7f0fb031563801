"""The Python API: one module for each command."""
