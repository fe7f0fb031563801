"""Finding the fastest way to run a model on this device, by measuring the candidates."""
