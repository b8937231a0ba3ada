"""From the tables that users hold to encoded rows: reading, sampling, pooling and spooling."""
