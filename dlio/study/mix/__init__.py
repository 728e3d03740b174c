"""`dlio mix`: workloads alone, and then as neighbours."""
