"""What `import dlio` offers. It never prints, exits or installs a signal handler."""
