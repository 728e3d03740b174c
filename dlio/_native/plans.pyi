class Plan:
    window_count: int
