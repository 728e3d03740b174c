"""`dlio record`: runs a job with the library in `_native/recorder/` preloaded, and packs its logs into one trace."""
