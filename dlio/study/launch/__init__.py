"""Where runs happen: under a launcher, in a container, or on other hosts."""
