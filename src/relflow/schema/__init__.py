"""What the user declares: branches, leaves, masks, addresses, query paths and presets."""
