"""Settings and presets, and running them."""
