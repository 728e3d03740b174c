"""What `workflow.profiling` leaves in `profiling.logdir`. Only a run that asks for it imports this."""
