"""How a library grows: Algorithm 1 as a policy over the statistics of each optimizer step. Start at `engine`."""
