"""From sample order to batches: the reader pool, the bounded queue and the buffers.

The unit of scheduling is a window: one or more batches, planned together, read into one buffer by a few jobs, and
handed over whole. Windows finish in any order and are delivered in the order that they were planned.
"""
