"""From the arguments of a call to a plan for a device. Pure: nothing here imports Triton or touches a GPU."""
