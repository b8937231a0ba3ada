"""The solver behind linear_operator's interface."""
