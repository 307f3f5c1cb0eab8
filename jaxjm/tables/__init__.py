"""Reads, joins and checks the users' tables, and writes the tables of results."""
