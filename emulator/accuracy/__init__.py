"""Fitting the cost model to measurements, and scoring it against them."""
