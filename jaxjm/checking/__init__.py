"""Whether a cohort looks as the model says: residuals, and tests on them."""
