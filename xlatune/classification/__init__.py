"""Classifiers, regressors and reward models: their steps, their scores and their folds."""
