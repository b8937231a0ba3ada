"""Likelihoods for classification."""
