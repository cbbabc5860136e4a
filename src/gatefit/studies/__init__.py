"""Physics studies, from detector data to firmware."""
