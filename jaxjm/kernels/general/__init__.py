"""Integrals for any model, written for one patient at a time.

Gaussian markers still collapse exactly. Everything else is a list of factors, made of rows that are
linear in `b`, and is integrated over just the directions that those rows span.
"""
