"""Sources and files to and from Arrow."""
