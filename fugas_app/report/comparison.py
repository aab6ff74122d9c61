def write_comparison_report(*a):
    return []
