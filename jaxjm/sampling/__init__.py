"""Posterior sampling with NumPyro, and what is worked out from the draws."""
