"""The backend for any object store, built on a client that makes its few kinds of request."""
