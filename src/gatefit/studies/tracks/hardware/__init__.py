"""The hardware blocks before and after the network, and the top level that connects them."""
