"""Factor analysers: Gaussians whose covariances are of low rank plus a diagonal."""
