"""The check that kernels pass on a GPU whose features they have never run on."""
