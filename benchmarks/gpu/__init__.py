"""Time, utilisation and memory of the GPU stages and of their baselines. It needs neither Rerun nor Open3D."""
