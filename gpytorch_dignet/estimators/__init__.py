"""scikit-learn estimators over the GPyTorch models."""
