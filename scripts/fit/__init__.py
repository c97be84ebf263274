"""Fitting the cost model to public measurements."""
