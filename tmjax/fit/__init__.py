"""Losses, the one optimisation loop, and a thin file for each kind of fit."""
