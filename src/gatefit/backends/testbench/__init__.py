"""Test benches and their vectors."""
