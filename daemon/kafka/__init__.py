"""The wrapper of kafka-python. No other package imports that library."""
