"""From records to the tensors of a training step."""
