"""Triangular maps: T_k(x) = c_k(x) + the integral from 0 to x_k of g(h_k(x_<k, t)) dt."""
