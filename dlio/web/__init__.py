"""`dlio serve`: a local web application over a folder's files and dlio's commands."""
