"""What each integration rule costs, and how near it comes, on one model and cohort."""
