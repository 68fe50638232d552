"""Host kernels that run underneath mlx-lm's model code when MLX's device is the CPU."""
