"""Turns formulas and tables into the columns and arrays that the kernels take."""
