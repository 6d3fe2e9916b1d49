"""Kakati's study (arXiv:2610.32562): what encoders keep of simulated calorimeter showers."""
