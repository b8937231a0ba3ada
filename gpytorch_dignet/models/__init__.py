"""Ready-made GPyTorch models."""
