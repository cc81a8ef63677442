"""Tables and their declarations: reading them, inferring keys and times, and finding overwritten columns."""
