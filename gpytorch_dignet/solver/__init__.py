"""Inference as plain tensor code: covariances, preconditioned solves, posteriors and training."""
