"""Runs the kernels over a cohort of any size, refining each patient to a tolerance."""
