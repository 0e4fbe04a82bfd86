"""The formats that servers speak, with no I/O."""
