"""Exact inference when the rows are themselves a digital net."""
