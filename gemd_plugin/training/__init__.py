"""Pre-training, distillation and meta-training."""
