"""Code that the studies share: settings, step execution and storage, statistics and plots."""
