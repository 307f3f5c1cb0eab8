"""Runs kernels over many patients: tiles, threads, devices and progress."""
