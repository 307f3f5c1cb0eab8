"""Maximises the marginal likelihood of a cohort, and judges the result."""
