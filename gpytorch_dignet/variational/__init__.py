"""Minibatch variational inference on the nets."""
