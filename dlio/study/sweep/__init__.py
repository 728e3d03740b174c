"""Many runs from one configuration: planning them, running each in a process of its own, and resuming."""
