"""What the formats `jsonl` and `text` share. A sample is a line that is not blank, in UTF-8 and without its end."""
