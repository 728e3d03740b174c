"""The backend for a mounted file system."""
