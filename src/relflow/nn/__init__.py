"""The network: tensors to tensors."""
