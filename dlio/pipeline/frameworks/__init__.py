"""`reader.use_framework_loader`: the real tf.data or DataLoader, and the usual libraries, in place of the pipeline.

The dataset is still indexed, dealt to the ranks and evicted by dlio, so that both read the same samples.
"""
