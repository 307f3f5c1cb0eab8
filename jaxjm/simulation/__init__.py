"""Simulates cohorts from a model with parameters."""
