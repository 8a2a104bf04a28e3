"""A non-Gaussian Markov chain whose density is known."""

import numpy as np


def chain(seed, n, dim):
    """Samples and their log-densities, from standard normal z and x_(-1) = x_(-2) = 0:

    x_k = 0.5 x_(k-1) + 0.8 cos x_(k-2) + (0.6 + 0.2 tanh x_(k-1)) sinh(1.2 arcsinh z_k) / 1.2
    """
    z = np.random.default_rng(seed).normal(size=(n, dim))
    angle = 1.2 * np.arcsinh(z)
    x, scale = np.zeros((n, dim + 2)), np.empty((n, dim))
    for k in range(dim):
        scale[:, k] = 0.6 + 0.2 * np.tanh(x[:, k + 1])
        x[:, k + 2] = 0.5 * x[:, k + 1] + 0.8 * np.cos(x[:, k]) + scale[:, k] * np.sinh(angle[:, k]) / 1.2
    log_density = -(z**2) / 2 - np.log(np.sqrt(2 * np.pi) * scale * np.cosh(angle) / np.hypot(1, z))
    return x[:, 2:], log_density.sum(axis=1)
