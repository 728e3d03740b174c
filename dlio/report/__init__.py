"""Reports: runs of any tool as flat records, and the tables, CSV files and pages that are made from them."""
