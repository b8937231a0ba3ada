"""The estimators' default policy, from encoded rows to fitted surfaces."""
