"""What Parquet and Arrow share. A sample is the values of a row's selected columns, end to end."""
