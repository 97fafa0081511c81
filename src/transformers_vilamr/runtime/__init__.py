"""What training and generation share: devices, model families, attention, position ids and CPU kernels."""
