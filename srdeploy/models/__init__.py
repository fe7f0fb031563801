"""Networks, presets and checkpoints."""
