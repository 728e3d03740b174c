"""Object stores that speak S3. Only a run that uses one imports this."""
