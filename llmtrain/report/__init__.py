"""The HTML report, which shows one run or compares several."""
