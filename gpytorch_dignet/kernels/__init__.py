"""The GPyTorch kernels, with their prediction strategies."""
