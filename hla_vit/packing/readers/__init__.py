"""One module for each layout, beside the parts that they share. `base.Reader` says how to write one."""
