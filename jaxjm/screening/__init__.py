"""Detects values that are valid numbers but implausible data, such as those in another unit."""
