"""Measuring a team on a data set: reading rows, scoring answers, and comparing the scores."""
