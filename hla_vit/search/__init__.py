"""Hyperparameter search and the experiments of the paper."""
