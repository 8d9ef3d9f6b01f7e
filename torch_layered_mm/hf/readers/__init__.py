"""A reader for each kind of checkpoint: a function of the files and of the model on the meta device, to a `Reading`."""
