"""What a pass has to know about Python itself: its objects, its frames and its bytecode."""
