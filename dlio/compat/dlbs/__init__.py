"""HPE's Deep Learning Benchmarking Suite (DLBS): its parameters, logs and reports."""
