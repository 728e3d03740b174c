"""The models of `result.json`. Its schema and the tables in docs/result-fields.md are made from them.

To add a field, declare it here with a default, so that stored results still load. Then fill it in where its model is
made, and run `make docs`.
"""
