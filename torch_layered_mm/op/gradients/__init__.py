"""The operator's derivatives, backward and forward. They may import `op.library` and `backends`."""
