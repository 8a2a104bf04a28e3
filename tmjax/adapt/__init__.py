"""Fits that choose their own terms or directions."""
