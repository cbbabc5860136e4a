"""General utilities that depend on no other part of gatefit."""
